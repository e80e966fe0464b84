// The containers that memtrace advises against in Java, each beside the one that it advises.
//
//     Remedies CASE before|after ELEMENTS MILLISECONDS
//
// It prints the nanoseconds for each element or look-up, and a checksum that both forms share.
import java.util.*;
import java.util.function.LongSupplier;

public class Remedies {
    static final Random random = new Random(1);
    static final int LOOK_UPS = 200_000;

    static class Order {
        long total;
        int customer;
    }

    static int[] keys(int count, int limit) {
        return random.ints(count, 0, limit).toArray();
    }

    // Values that are looked up by their index.
    static LongSupplier boxed(int count, boolean isFixed) {
        long[] values = random.longs(count).toArray();
        int[] wanted = keys(LOOK_UPS, count);
        if (isFixed)
            return () -> {
                long sum = 0;
                for (int key : wanted)
                    sum += values[key];
                return sum;
            };
        List<Long> list = new ArrayList<>(Arrays.stream(values).boxed().toList());
        return () -> {
            long sum = 0;
            for (int key : wanted)
                sum += list.get(key);
            return sum;
        };
    }

    static LongSupplier hashMap(int count, boolean isFixed) {
        int[] keys = random.ints(count, 1, Integer.MAX_VALUE).toArray(), wanted = keys(LOOK_UPS, count);
        Arrays.setAll(wanted, i -> keys[wanted[i]]);
        if (!isFixed) {
            Map<Integer, Integer> map = new HashMap<>();
            for (int key : keys)
                map.put(key, key / 2);
            return () -> {
                long sum = 0;
                for (int key : wanted)
                    sum += map.get(key);
                return sum;
            };
        }
        int[] table = new int[8 * Integer.highestOneBit(count)];
        for (int key : keys) {
            int slot = slot(table, key);
            table[slot] = key;
            table[slot + 1] = key / 2;
        }
        return () -> {
            long sum = 0;
            for (int key : wanted)
                sum += table[slot(table, key) + 1];
            return sum;
        };
    }

    static int slot(int[] table, int key) {
        int slot = (key * 0x9E3779B9 >>> 4) * 2 & table.length - 1;
        while (table[slot] != key && table[slot] != 0)
            slot = slot + 2 & table.length - 1;
        return slot;
    }

    static LongSupplier treeMap(int count, boolean isFixed) {
        int[] keys = keys(count, Integer.MAX_VALUE), wanted = keys(LOOK_UPS, count);
        Arrays.setAll(wanted, i -> keys[wanted[i]]);
        if (!isFixed) {
            Map<Integer, Integer> map = new TreeMap<>();
            for (int key : keys)
                map.put(key, key / 2);
            return () -> {
                long sum = 0;
                for (int key : wanted)
                    sum += map.get(key);
                return sum;
            };
        }
        int[] sorted = Arrays.stream(keys).sorted().toArray();
        int[] values = Arrays.stream(sorted).map(key -> key / 2).toArray();
        return () -> {
            long sum = 0;
            for (int key : wanted)
                sum += values[Arrays.binarySearch(sorted, key)];
            return sum;
        };
    }

    static LongSupplier linkedList(int count, boolean isFixed) {
        List<Integer> list = isFixed ? new ArrayList<>() : new LinkedList<>();
        for (int i = 0; i < count; i++)
            list.add(i % 100);
        return () -> {
            long sum = 0;
            for (int value : list)
                sum += value;
            return sum;
        };
    }

    // Records that are looked up by their index.
    static LongSupplier objects(int count, boolean isFixed) {
        long[] totals = random.longs(count).toArray();
        int[] customers = keys(count, 100), wanted = keys(LOOK_UPS, count);
        if (isFixed)
            return () -> {
                long sum = 0;
                for (int key : wanted)
                    sum += totals[key];
                return sum + customers[0];
            };
        Order[] orders = new Order[count];
        for (int i = 0; i < count; i++) {
            orders[i] = new Order();
            orders[i].total = totals[i];
            orders[i].customer = customers[i];
        }
        return () -> {
            long sum = 0;
            for (int key : wanted)
                sum += orders[key].total;
            return sum + orders[0].customer;
        };
    }

    public static void main(String[] args) {
        boolean isFixed = args[1].equals("after");
        int count = Integer.parseInt(args[2]);
        LongSupplier round = switch (args[0]) {
            case "boxed" -> boxed(count, isFixed);
            case "hash_map" -> hashMap(count, isFixed);
            case "tree_map" -> treeMap(count, isFixed);
            case "linked_list" -> linkedList(count, isFixed);
            case "objects" -> objects(count, isFixed);
            default -> throw new IllegalArgumentException(args[0]);
        };
        System.gc();
        System.out.println("ready");
        List<Long> times = new ArrayList<>();
        long checksum = 0, end = System.nanoTime() + 1_000_000 * Long.parseLong(args[3]);
        for (long start; (start = System.nanoTime()) < end; times.add(System.nanoTime() - start))
            checksum = round.getAsLong();
        Collections.sort(times);
        double steps = args[0].equals("linked_list") ? count : LOOK_UPS;
        System.out.println(times.get(times.size() / 2) / steps + " " + checksum);
    }
}
