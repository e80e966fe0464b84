// Formats and parses numbers, which is all computation and short-lived allocation.
package main

import "strconv"

func prepare() {}

func pass() (total uint64) {
	for i := 0; i < 100_000; i++ {
		text := strconv.FormatFloat(float64(nextRandom()%1e9)/7, 'g', -1, 64)
		value, _ := strconv.ParseFloat(text, 64)
		total += uint64(value)
	}
	return total
}
