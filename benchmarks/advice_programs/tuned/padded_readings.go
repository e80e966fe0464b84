// Scans sensor readings whose flags are each followed by seven bytes of padding.
package main

type Reading struct {
	valid   uint8
	time    uint64
	unit    uint8
	value   uint64
	quality uint8
}

type PackedReading struct {
	time, value          uint64
	valid, unit, quality uint8
}

var readings []Reading
var packed []PackedReading

func prepare() {
	const count = 6_000_000
	if after {
		packed = make([]PackedReading, count)
	} else {
		readings = make([]Reading, count)
	}
	for i := range packed {
		packed[i] = PackedReading{valid: 1, time: uint64(i), value: 7}
	}
	for i := range readings {
		readings[i] = Reading{valid: 1, time: uint64(i), value: 7}
	}
}

func pass() (total uint64) {
	for i := range packed {
		r := &packed[i]
		total += r.time ^ r.value + uint64(r.valid+r.unit+r.quality)
	}
	for i := range readings {
		r := &readings[i]
		total += r.time ^ r.value + uint64(r.valid+r.unit+r.quality) // expect: struct_padding
	}
	return total
}
