// More loops whose hot lines and fields are known, marked as in Warehouse.java. The rules that
// choose a line were not tuned on these.
//
//     Routes MILLISECONDS TOWNS
package com.shop;

import java.util.*;
import java.util.function.LongSupplier;

class Town {
    int visit;
    double toll = 1;
    Town[] roads = new Town[3];
}

class Depot {
    long code;
    Depot lower, higher;
}

record Parcel(int zone, double price) {} // streams: Parcel.price *

interface Vehicle {
    long load();
}

class Van implements Vehicle {
    int boxes = 2;

    public long load() {
        return boxes; // fleet: Van.load Van.boxes
    }
}

class Lorry implements Vehicle {
    long pallets = 5;

    public long load() {
        return pallets * 40; // fleet: Lorry.load Lorry.pallets
    }
}

public class Routes {
    static final Random random = new Random(1);
    static volatile long sink;
    static int visit;

    static long search(Town start, Town[] queue, int mark) {
        int head = 0, tail = 0;
        double tolls = 0;
        queue[tail++] = start;
        while (head < tail && tail < queue.length - 3) {
            Town town = queue[head++]; // graph: Routes.search Town[]
            tolls += town.toll; // graph: Routes.search Town.toll
            for (Town next : town.roads) { // graph: Routes.search Town.roads Town[]
                if (next.visit != mark) { // graph: Routes.search Town.visit
                    next.visit = mark; // graph: Routes.search Town.visit
                    queue[tail++] = next; // graph: Routes.search Town[]
                }
            }
        }
        return (long) tolls;
    }

    static long find(Depot depot, long code) {
        while (depot != null) {
            long own = depot.code; // tree: Routes.find Depot.code
            if (own == code)
                return 1;
            if (code < own)
                depot = depot.lower; // tree: Routes.find Depot.lower
            else
                depot = depot.higher; // tree: Routes.find Depot.higher
        }
        return 0;
    }

    static long capacity(Vehicle[] fleet) {
        long sum = 0;
        for (Vehicle vehicle : fleet) // fleet: Routes.capacity Vehicle[]
            sum += vehicle.load(); // fleet: Routes.capacity Van.<header> Lorry.<header>
        return sum;
    }

    static long takings(List<Parcel> parcels) {
        return (long) parcels.stream().mapToDouble(Routes::charge).sum(); // streams: Routes.takings *
    }

    static double charge(Parcel parcel) {
        return parcel.price() * parcel.zone(); // streams: Routes.charge *
    }

    static long tally(short[] zones, int[] picks, float[] totals) {
        for (int i = 0; i < picks.length; i++) {
            int pick = picks[i]; // tables: Routes.tally int[]
            int zone = zones[pick]; // tables: Routes.tally short[]
            totals[pick ^ zone] += 1; // tables: Routes.tally float[]
        }
        return 0;
    }

    static Depot insert(Depot root, Depot depot) {
        if (root == null)
            return depot;
        if (depot.code < root.code)
            root.lower = insert(root.lower, depot);
        else
            root.higher = insert(root.higher, depot);
        return root;
    }

    static Map<String, LongSupplier> build(int count) {
        Town[] towns = new Town[count], queue = new Town[count];
        Vehicle[] fleet = new Vehicle[count];
        List<Parcel> parcels = new ArrayList<>();
        Depot root = null;
        for (int i = 0; i < count; i++) {
            towns[i] = new Town();
            fleet[i] = i % 2 == 0 ? new Van() : new Lorry();
            parcels.add(new Parcel(i % 7, i));
            Depot depot = new Depot();
            depot.code = random.nextLong();
            root = i % 2 == 0 ? insert(root, depot) : root;
        }
        for (Town town : towns)
            Arrays.setAll(town.roads, i -> towns[random.nextInt(count)]);
        System.gc();
        Collections.shuffle(Arrays.asList(fleet), random);
        Collections.shuffle(parcels, random);
        int[] picks = random.ints(count, 0, 1 << 23).toArray();
        short[] zones = new short[1 << 23];
        float[] totals = new float[1 << 23];
        Depot depots = root;
        return new TreeMap<>(Map.of(
            "graph", () -> search(towns[0], queue, ++visit),
            "tree", () -> {
                long found = 0, code = System.nanoTime();
                for (int i = 0; i < 10_000; i++)
                    found += find(depots, code += 0x9E3779B97F4A7C15L);
                return found;
            },
            "fleet", () -> capacity(fleet),
            "streams", () -> takings(parcels),
            "tables", () -> tally(zones, picks, totals)));
    }

    public static void main(String[] args) throws InterruptedException {
        for (var loop : build(Integer.parseInt(args[1])).entrySet()) {
            long end = System.nanoTime() + 1_000_000 * Long.parseLong(args[0]);
            Thread thread = new Thread(() -> {
                while (System.nanoTime() < end)
                    sink += loop.getValue().getAsLong();
            }, loop.getKey());
            thread.start();
            while (thread.isAlive()) {
                sink += new byte[400_000].hashCode();
                thread.join(4);
            }
        }
    }
}
