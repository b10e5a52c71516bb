package cpu

import "github.com/sluice/sluice/internal/format/quant"

// The codebooks, where the assembly reads them.
var (
	iq1Codebook    [2048 * 8]byte
	iq2XXSCodebook [256 * 8]byte
	iq2XSCodebook  [512 * 8]byte
	iq2SCodebook   [1024 * 8]byte
	iq3XXSCodebook [256 * 4]byte
	iq3SCodebook   [512 * 4]byte

	// Those of IQ3 again under each choice of four signs, as signedLevel has them.
	iq3XXSSigned [16 * 256 * 4]byte
	iq3SSigned   [16*512*2 + 2]byte // a nibble a level, to stay in the first-level cache; an entry is read as four bytes
)

func init() {
	const zero, nudge = 12, 1 // the kernels of IQ1 take their levels unsigned and nudged up
	for i, level := range quant.Codebook(quant.IQ1_S) {
		iq1Codebook[i] = level + zero + nudge
	}
	copy(iq2XXSCodebook[:], quant.Codebook(quant.IQ2_XXS))
	copy(iq2XSCodebook[:], quant.Codebook(quant.IQ2_XS))
	copy(iq2SCodebook[:], quant.Codebook(quant.IQ2_S))
	copy(iq3XXSCodebook[:], quant.Codebook(quant.IQ3_XXS))
	copy(iq3SCodebook[:], quant.Codebook(quant.IQ3_S))

	for i := range iq3XXSSigned {
		iq3XXSSigned[i] = signedLevel(iq3XXSCodebook[i%len(iq3XXSCodebook)], 62, i/len(iq3XXSCodebook)>>(i%4))
	}
	for entry := range 16 * 512 { // its number has the signs below its ninth bit
		levels, signs := iq3SCodebook[(entry>>12<<8|entry&255)*4:][:4], entry>>8
		for i, size := range levels {
			iq3SSigned[2*entry+i%2] |= signedLevel(size, 15, signs>>i) << (i / 2 * 4)
		}
	}
}

// signedLevel returns (l+largest)/2 for the level l of the given size, which is negative if signs is odd.
func signedLevel(size, largest byte, signs int) byte {
	if signs&1 != 0 {
		return (largest - size) / 2
	}
	return (largest + size) / 2
}
