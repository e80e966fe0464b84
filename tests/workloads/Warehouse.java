// Loops whose hot lines and fields are known. Each runs in a thread that has its name.
//
//     Warehouse MILLISECONDS ORDERS [LOOP...]
//
// A comment of the form "LOOP: FUNCTION MEMBER..." marks a line that accesses those members in that
// loop. Meanwhile the thread "garbage" allocates, and replaces live objects, so that they move.
package com.shop;

import java.util.*;
import java.util.function.LongSupplier;

class Customer {
    long id;
    int discount;
    boolean isActive = true;
}

class Item {
    int weight = 1;
}

class Order extends Item {
    long total = 3;
    Customer customer;
    Order next;
    short shelf;

    long total() {
        return total; // inlined: Order.total Order.total
    }
}

public class Warehouse {
    static Order[] orders;
    static int[] steps;
    static long[] stock;
    static Map<Integer, Order> byId = new HashMap<>();
    static volatile long sink;

    static long revenue(Order[] orders) {
        long sum = 0;
        for (int i = 0; i < orders.length; i++) {
            Order order = orders[i]; // fields: Warehouse.revenue Order[]
            long total = order.total; // fields: Warehouse.revenue Order.total
            Customer customer = order.customer; // fields: Warehouse.revenue Order.customer
            sum += total - customer.discount; // fields: Warehouse.revenue Customer.discount
        }
        return sum;
    }

    static long chase(Order order, int count) {
        for (int i = 0; i < count; i++)
            order = order.next; // chain: Warehouse.chase Order.next
        return order.shelf;
    }

    static int weightOf(Order order) {
        return order.weight; // inlined: Warehouse.weightOf Order.weight
    }

    static long audit(Order[] orders) {
        long sum = 0;
        for (int i = 0; i + 1 < orders.length; i += 2) {
            Order first = orders[i], second = orders[i + 1]; // inlined: Warehouse.audit Order[]
            sum += weightOf(first);
            sum += second.total();
        }
        return sum;
    }

    static long restock(int[] steps, long[] stock) {
        int at = 0;
        for (int i = 0; i < 100_000; i++) {
            at = steps[at]; // arrays: Warehouse.restock int[]
            stock[at] += i; // arrays: Warehouse.restock long[]
        }
        return at;
    }

    static long lookUp(Map<Integer, Order> byId, int[] steps) {
        long found = 0;
        for (int i = 0; i < steps.length; i++) {
            int id = steps[i]; // library: Warehouse.lookUp int[]
            if (byId.get(id) != null) // library: Warehouse.lookUp *
                found++;
        }
        return found;
    }

    static long copy(long[] stock) {
        System.arraycopy(stock, 0, stock, stock.length / 2, stock.length / 2); // stub: Warehouse.copy long[]
        return stock[1];
    }

    static long descend(int depth) {
        return depth == 0 ? revenue(orders) : descend(depth - 1) + 1;
    }

    static void build(int count) {
        Random random = new Random(1);
        orders = new Order[count];
        steps = new int[count];
        stock = new long[count];
        Customer[] customers = new Customer[count];
        for (int i = 0; i < count; i++) {
            orders[i] = new Order();
            customers[i] = new Customer();
            steps[i] = i;
            if (i < count / 4)
                byId.put(i, orders[i]);
        }
        // The collector lays objects out in the order in which it finds them, so each kind of link
        // has a shuffle of its own. Sattolo's algorithm makes `steps` a single cycle.
        for (int i = count - 1; i > 0; i--) {
            int other = random.nextInt(i), step = steps[i];
            steps[i] = steps[other];
            steps[other] = step;
        }
        for (int i = 0; i < count; i++) {
            orders[i].next = orders[steps[i]];
            orders[i].customer = customers[random.nextInt(count)];
        }
        Collections.shuffle(Arrays.asList(orders), random);
    }

    static void makeGarbage() {
        Random random = new Random(2);
        for (;;) {
            for (int i = 0; i < 2000; i++)
                orders[random.nextInt(orders.length)].customer = new Customer();
            for (int i = 0; i < 100; i++)
                sink += new byte[8000 + i].hashCode();
            java.util.concurrent.locks.LockSupport.parkNanos(5_000_000);
        }
    }

    // Prints the offset of each field of an Order, as the JVM itself reports it.
    static void printLayout() throws ReflectiveOperationException {
        var instance = sun.misc.Unsafe.class.getDeclaredField("theUnsafe");
        instance.setAccessible(true);
        var unsafe = (sun.misc.Unsafe) instance.get(null);
        for (Class<?> type : List.of(Item.class, Order.class))
            for (var field : type.getDeclaredFields())
                System.out.println("offset " + field.getName() + " " + unsafe.objectFieldOffset(field));
    }

    public static void main(String[] args) throws Exception {
        printLayout();
        build(Integer.parseInt(args[1]));
        Map<String, LongSupplier> loops = new LinkedHashMap<>();
        loops.put("fields", () -> descend(3));
        loops.put("chain", () -> chase(orders[0], 200_000));
        loops.put("inlined", () -> audit(orders));
        loops.put("arrays", () -> restock(steps, stock));
        loops.put("library", () -> lookUp(byId, steps));
        loops.put("stub", () -> copy(stock));
        if (args.length > 2)
            loops.keySet().retainAll(Arrays.asList(args));
        Thread garbage = new Thread(Warehouse::makeGarbage, "garbage");
        garbage.setDaemon(true);
        garbage.start();
        System.out.println("ready");
        for (var loop : loops.entrySet()) {
            long end = System.nanoTime() + 1_000_000 * Long.parseLong(args[0]);
            Thread thread = new Thread(() -> {
                while (System.nanoTime() < end)
                    sink += loop.getValue().getAsLong();
            }, loop.getKey());
            thread.start();
            thread.join();
        }
    }
}
