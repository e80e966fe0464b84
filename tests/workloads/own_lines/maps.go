// Each marked line causes at least 64 page faults, in the runtime or the standard library.
package main

import (
	"encoding/binary"
	"syscall"
)

const size = 64 * 4096

func fresh() []byte {
	flags := syscall.MAP_PRIVATE | syscall.MAP_ANONYMOUS
	bytes, _ := syscall.Mmap(-1, 0, size, syscall.PROT_READ|syscall.PROT_WRITE, flags)
	return bytes
}

//go:noinline
func number(pages []byte) {
	for at := 0; at < size; at += 4096 {
		binary.LittleEndian.PutUint64(pages[at:], 1) // MARK main.number
	}
}

//go:noinline
func duplicate(to, from []byte) {
	copy(to, from) // MARK main.duplicate
}

//go:noinline
func index(orders map[int]int) {
	for id := 0; id < 40000; id++ {
		orders[id] = id // MARK main.index
	}
}

func main() {
	syscall.RawSyscall(syscall.SYS_PRCTL, 41, 1, 0) // PR_SET_THP_DISABLE
	pages := fresh()
	number(pages)
	duplicate(fresh(), pages)
	index(map[int]int{})
}
