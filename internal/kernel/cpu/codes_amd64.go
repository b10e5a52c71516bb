//nolint:unused // the assembly reads these tables
package cpu

import (
	"slices"

	"github.com/sluice/sluice/internal/format/quant"
)

// The codebooks as the streams for VBMI read them. They are slices since the heap, unlike the linker,
// starts them on a cache line.
var (
	iq1Codes    = packedCodes(quant.IQ1_S, 8)
	iq2XXSCodes = packedCodes(quant.IQ2_XXS, 8)
	iq2XSCodes  = packedCodes(quant.IQ2_XS, 8)
	iq2SCodes   = packedCodes(quant.IQ2_S, 8)
	iq3XXSCodes = packedCodes(quant.IQ3_XXS, 4)
	iq3SCodes   = packedCodes(quant.IQ3_S, 4)

	iq1Steps = codeSteps(iq1Codes[2048:])
)

// packedCodes returns a byte for the first half of each entry of so many values, and then one for each
// second half. A level's code is its rank among the codebook's distinct levels. The codes of a half's
// first two levels start at bits 0 and 4 of its byte, and if it has four, the others' at bits 2 and 6.
func packedCodes(t quant.Type, values int) []byte {
	levels := cast[int8](quant.Codebook(t))
	var sizes []int8
	for _, level := range levels {
		if !slices.Contains(sizes, level) {
			sizes = append(sizes, level)
		}
	}
	slices.Sort(sizes)
	entries := len(levels) / values
	codes := make([]byte, 2*entries)
	for n := range codes {
		for place, level := range levels[n*values/2:][:values/2] {
			codes[n%2*entries+n/2] |= byte(slices.Index(sizes, level)) << (place%2*4 + place/2*2)
		}
	}
	return codes
}

// codeSteps describes 2,048 codes that change at most once in each 16, as the second halves of IQ1 do:
// by the first of each 16, then by the last of each, and then by where the change comes.
func codeSteps(codes []byte) []byte {
	steps := make([]byte, 3*128)
	for i := range 128 {
		run := codes[16*i:][:16]
		steps[i], steps[128+i], steps[256+i] = run[0], run[15], byte(slices.Index(run, run[15]))
	}
	return steps
}
