package main

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/sluice/sluice/internal/format/quant"
)

// codebooks returns the header that gives more_formats.cuh the codebooks.
func codebooks() (header []byte) {
	for _, t := range []quant.Type{quant.IQ1_S, quant.IQ2_XXS, quant.IQ2_XS, quant.IQ2_S} {
		header = declare(header, t, 1, ranks(quant.Codebook(t)))
	}
	header = declare(header, quant.IQ3_XXS, 16, quant.Codebook(quant.IQ3_XXS))
	return declare(header, quant.IQ3_S, 16, folded(ranks(quant.Codebook(quant.IQ3_S))))
}

// folded puts each entry of two bytes beside its like in the second half.
func folded(entries []byte) (words []byte) {
	for i, half := 0, len(entries)/2; i < half; i += 2 {
		words = append(words, entries[i], entries[i+1], entries[half+i], entries[half+i+1])
	}
	return words
}

// ranks packs each level as a nibble, which counts the smaller levels that the codebook has.
func ranks(levels []byte) (packed []byte) {
	distinct := slices.Compact(slices.SortedFunc(slices.Values(levels), func(a, b byte) int { return int(int8(a)) - int(int8(b)) }))
	for two := range slices.Chunk(levels, 2) {
		packed = append(packed, byte(slices.Index(distinct, two[0])|slices.Index(distinct, two[1])<<4))
	}
	return packed
}

func declare(header []byte, t quant.Type, copies int, words []byte) []byte {
	header = fmt.Appendf(header, "CODEBOOK(%v_Codebook, %d", t, copies)
	for word := range slices.Chunk(words, 4) {
		header = fmt.Appendf(header, ", %#x", binary.LittleEndian.Uint32(word))
	}
	return append(header, ")\n"...)
}
