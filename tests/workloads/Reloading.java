// Loads, runs and unloads one class after another, so that the JVM reuses the addresses of their
// metadata and compiled code. The classes differ only in their name, which the thread takes too.
package com.shop;

import java.nio.charset.StandardCharsets;

class Turn0000 implements Runnable {
    long[] counts = new long[1 << 12];
    int at;

    void step() {
        for (int i = 0; i < 1000; i++)
            counts[at = at * 5 + 1 & 4095]++;
    }

    public void run() {
        for (long end = System.nanoTime() + 80_000_000; System.nanoTime() < end;)
            step();
    }
}

public class Reloading extends ClassLoader {
    public static void main(String[] args) throws Exception {
        byte[] file = Reloading.class.getResourceAsStream("Turn0000.class").readAllBytes();
        String template = new String(file, StandardCharsets.ISO_8859_1);
        for (int turn = 1; turn <= Integer.parseInt(args[0]); turn++) {
            String name = "Turn" + Integer.toString(10_000 + turn).substring(1);
            run(name, template.replace("Turn0000", name).getBytes(StandardCharsets.ISO_8859_1));
            System.gc();
            Thread.sleep(20);
        }
    }

    static void run(String name, byte[] file) throws Exception {
        var make = new Reloading().defineClass(null, file, 0, file.length).getDeclaredConstructor();
        make.setAccessible(true);
        Thread thread = new Thread((Runnable) make.newInstance(), name);
        thread.start();
        thread.join();
        Thread.sleep(50);
    }
}
