// Counts in a large built-in map. It waits for memory, but in buckets that only the runtime lays out.
package main

const distinct = 3_000_000

var counts = make(map[uint64]uint64, distinct)

func prepare() {
	for key := uint64(0); key < distinct; key++ {
		counts[key] = 1
	}
}

func pass() (total uint64) {
	for i := 0; i < 500_000; i++ {
		total += counts[nextRandom()%distinct]
	}
	return total
}
