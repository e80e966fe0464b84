// Nets what each pair of banks owe each other, which reads a matrix along both of its axes.
// expect remedy: in tiles
package main

const banks = 5000

var owed []int64

func prepare() {
	owed = make([]int64, banks*banks)
	for i := range owed {
		owed[i] = int64(nextRandom() & 0xffff)
	}
}

// exposure sums the squares of the net debts between two ranges of banks.
func exposure(firstDebtor, firstCreditor, count int) (total uint64) {
	for a := firstDebtor; a < firstDebtor+count; a++ {
		for b := firstCreditor; b < firstCreditor+count; b++ {
			net := owed[a*banks+b] - owed[b*banks+a] // expect: sparse_lines
			total += uint64(net * net)
		}
	}
	return total
}

func pass() (total uint64) {
	if !after {
		return exposure(0, 0, banks)
	}
	const tile = 50
	for a := 0; a < banks; a += tile {
		for b := 0; b < banks; b += tile {
			total += exposure(a, b, tile)
		}
	}
	return total
}
