// Ledger ACCOUNTS: books orders on demand, as ledger.py does.
import java.lang.management.ManagementFactory;
import java.lang.management.ThreadMXBean;
import java.util.*;

public class Ledger {
    record Order(String account, String item) {}

    static final int ROUND = 500;
    static final Map<String, Long> accounts = new HashMap<>();
    static final Random random = new Random(1);
    static long sink;

    static void book(List<String> names) {
        List<Order> orders = new ArrayList<>();
        for (int i = 0; i < ROUND; i++)
            orders.add(new Order(names.get(random.nextInt(names.size())), "item" + random.nextInt(5000)));
        orders.sort(Comparator.comparing(Order::account));
        Map<String, Long> totals = new HashMap<>();
        for (Order order : orders)
            totals.merge(order.item(), accounts.get(order.account()), Long::sum);
        sink += totals.size();
    }

    public static void main(String[] arguments) {
        for (long n = 0; n < Integer.parseInt(arguments[0]); n++) accounts.put("account" + n, n);
        List<String> names = new ArrayList<>(accounts.keySet());
        ThreadMXBean clock = ManagementFactory.getThreadMXBean();
        System.out.println("ready");
        for (Scanner input = new Scanner(System.in); input.hasNextLong(); ) {
            long wanted = input.nextLong() * 1_000_000, steps = 0, spent;
            long began = clock.getCurrentThreadCpuTime();
            do {
                book(names);
                steps += ROUND;
            } while ((spent = clock.getCurrentThreadCpuTime() - began) < wanted);
            System.out.println(steps + " " + spent);
        }
    }
}
