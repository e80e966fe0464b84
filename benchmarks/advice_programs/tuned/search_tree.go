// Looks up keys in a binary search tree that never changes. The fix is a sorted slice.
// expect remedy: sorted slice
package main

import "sort"

type Node struct {
	key         uint64
	left, right *Node
}

var root *Node
var keys, sorted []uint64

func prepare() {
	for i := 0; i < 1_500_000; i++ {
		keys = append(keys, nextRandom())
	}
	if after {
		sorted = append(sorted, keys...)
		sort.Slice(sorted, func(a, b int) bool { return sorted[a] < sorted[b] })
		return
	}
	for _, key := range keys {
		link := &root
		for *link != nil {
			if key < (*link).key {
				link = &(*link).left
			} else {
				link = &(*link).right
			}
		}
		*link = &Node{key: key}
	}
}

func contains(key uint64) bool {
	if after {
		return sorted[sort.Search(len(sorted), func(i int) bool { return sorted[i] >= key })] == key
	}
	node := root
	for node != nil && node.key != key { // expect: pointer_chasing
		if key < node.key { // expect: pointer_chasing
			node = node.left // expect: pointer_chasing
		} else {
			node = node.right // expect: pointer_chasing
		}
	}
	return node != nil
}

func pass() (found uint64) {
	for i := 0; i < 100_000; i++ {
		if contains(keys[nextRandom()%uint64(len(keys))]) {
			found++
		}
	}
	return found
}
