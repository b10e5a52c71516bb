package main

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/sluice/sluice/internal/format/quant"
)

// codebooks returns the header that gives more_formats.cuh the codebooks, with a word for each entry.
func codebooks() (header []byte) {
	for _, t := range []quant.Type{quant.IQ1_S, quant.IQ2_XXS, quant.IQ2_XS, quant.IQ2_S} {
		header = declare(header, t, ranks(quant.Codebook(t)))
	}
	for _, t := range []quant.Type{quant.IQ3_XXS, quant.IQ3_S} {
		header = declare(header, t, quant.Codebook(t))
	}
	return header
}

// ranks packs each level as a nibble, which counts the smaller levels that the codebook has.
func ranks(levels []byte) (packed []byte) {
	distinct := slices.Compact(slices.SortedFunc(slices.Values(levels), func(a, b byte) int { return int(int8(a)) - int(int8(b)) }))
	for two := range slices.Chunk(levels, 2) {
		packed = append(packed, byte(slices.Index(distinct, two[0])|slices.Index(distinct, two[1])<<4))
	}
	return packed
}

func declare(header []byte, t quant.Type, words []byte) []byte {
	header = fmt.Appendf(header, "CODEBOOK(%v_Codebook", t)
	for word := range slices.Chunk(words, 4) {
		header = fmt.Appendf(header, ", %#x", binary.LittleEndian.Uint32(word))
	}
	return append(header, ")\n"...)
}
