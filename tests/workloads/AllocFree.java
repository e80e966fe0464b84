// Allocates and drops large arrays, and collects them so that the heap shrinks, again and again.
public class AllocFree {
    static byte[][] blocks;

    public static void main(String[] arguments) throws InterruptedException {
        for (int round = 0; round < 10; round++) {
            blocks = new byte[8][4 << 20];
            blocks = null;
            System.gc();
            Thread.sleep(20); // G1 uncommits memory in the background.
        }
    }
}
