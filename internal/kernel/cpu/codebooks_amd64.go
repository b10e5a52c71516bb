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
}
