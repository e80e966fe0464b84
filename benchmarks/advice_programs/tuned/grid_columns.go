// Finds the total rainfall of each day, in a grid that has a slice for each station.
// expect remedy: Exchange the loops
package main

const stations, days = 5000, 3000

var rainfall [][]uint64

func prepare() {
	for s := 0; s < stations; s++ {
		row := make([]uint64, days)
		for d := range row {
			row[d] = nextRandom() % 50
		}
		rainfall = append(rainfall, row)
	}
}

func pass() uint64 {
	totals := make([]uint64, days)
	if after {
		for s := range rainfall {
			for d := range totals {
				totals[d] += rainfall[s][d]
			}
		}
	} else {
		for d := range totals {
			for s := range rainfall {
				totals[d] += rainfall[s][d] // expect: sparse_lines
			}
		}
	}
	return totals[17]
}
