package checkpoint

import (
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/format/quant"
)

// A GGUF may have a factor for a whole matrix of NVFP4 or FP8, or for each expert's, in a tensor of
// its own. Such a matrix is a joined tensor of one tile.
var withFactors = map[quant.Type]quant.Type{quant.NVFP4: quant.NVFP4_APART, quant.F8_E4M3: quant.F8_APART}

// joinFactors makes each such pair one tensor. Factors that do not fit stay, to be refused.
func (t *table) joinFactors() {
	for _, x := range t.ordered {
		module, isWeight := strings.CutSuffix(x.name, weight)
		typ, ok := withFactors[x.typ]
		if !ok || !isWeight || len(x.shape) < 2 {
			continue
		}
		delete(t.byName, module+".input_scale") // it is for rounding activations to the same type
		rows, cols, factors := x.shape[len(x.shape)-2], x.shape[len(x.shape)-1], t.byName[module+".scale"]
		if factors == nil || factors.typ != quant.F32 || factors.values() != x.values()/rows/cols || cols%quant.BlockValues(typ) != 0 {
			continue
		}
		delete(t.byName, factors.name)
		x.join(&joined{typ: typ, blocks: x.place, scales: factors.place, rows: rows, cols: cols, tile: [2]int{rows, cols}, scaleType: quant.F32})
	}
	t.ordered = slices.DeleteFunc(t.ordered, func(x *tensor) bool { return !t.has(x.name) })
}
