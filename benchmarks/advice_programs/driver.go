// main for a program in Go. For each line of input, it runs that many passes and prints the
// checksum of the last.
package main

import "fmt"

var randomState uint64 = 88172645463325252

func nextRandom() uint64 {
	randomState ^= randomState << 13
	randomState ^= randomState >> 7
	randomState ^= randomState << 17
	return randomState
}

func main() {
	prepare()
	for {
		var passes int
		var checksum uint64
		if _, err := fmt.Scan(&passes); err != nil {
			return
		}
		for ; passes > 0; passes-- {
			checksum = pass()
		}
		fmt.Println(checksum)
	}
}
