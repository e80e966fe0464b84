// Looks prices up by item number. The program of docs/tutorial-java.md, after its fix.

public class Prices {
    static final int ITEMS = 1_000_000;

    static long total(long[] prices, int first) {
        long sum = 0;
        for (int i = first; i < first + 10_000; i++)
            sum += prices[(int) (i * 618_031L % ITEMS)];
        return sum;
    }

    public static void main(String[] arguments) {
        var prices = new long[ITEMS];
        for (int item = 0; item < ITEMS; item++)
            prices[item] = 1000L + item;
        long sum = 0;
        for (int basket = 0; basket < 3000; basket++)
            sum += total(prices, basket * 10_000);
        System.out.println(sum);
    }
}
