// Allocates, fills and drops a large block, and returns it to the kernel, again and again.
package main

import "runtime/debug"

var block []byte

func main() {
	for round := 0; round < 30; round++ {
		block = make([]byte, 8<<20)
		for i := 0; i < len(block); i += 4096 {
			block[i] = 1
		}
		block = nil
		debug.FreeOSMemory()
	}
}
