package checkpoint

import (
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/format/quant"
)

// A GGUF may have a factor for a whole matrix of NVFP4 or FP8, or for each expert's, in a tensor of
// its own. Such a matrix is read as a type that has the factor before each of its blocks.
var withFactors = map[quant.Type]quant.Type{quant.NVFP4: quant.NVFP4_SCALED, quant.F8_E4M3: quant.F8_BLOCK}

const factorBytes = 4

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
		x.typ, x.place = typ, place{file: x.file, joined: &joined{factored(x.place, factors.place, typ, rows, cols), factors.file}}
	}
	t.ordered = slices.DeleteFunc(t.ordered, func(x *tensor) bool { return !t.has(x.name) })
}

// factored is stacked matrices of type typ, made from their blocks without the factors.
func factored(blocks, factors place, typ quant.Type, rows, cols int) converted {
	rowBytes, size := quant.Size(typ, cols), quant.Size(typ, quant.BlockValues(typ))
	perRow, stored := rowBytes/size, size-factorBytes
	return converted{rowBytes, func(_, row int, dst []byte) error {
		band := max(1, bandBytes/rowBytes)
		scratch, buffer := borrow(band * rowBytes)
		defer buffers.Put(buffer)
		for len(dst) > 0 {
			n := min(band, len(dst)/rowBytes, rows-row%rows)
			factor, src := scratch[:factorBytes], scratch[factorBytes:][:n*perRow*stored]
			if err := factors.add(row / rows * factorBytes).read(factor); err != nil {
				return err
			}
			if err := blocks.add(row * perRow * stored).read(src); err != nil {
				return err
			}
			for ; len(src) > 0; src, dst = src[stored:], dst[size:] {
				le.PutUint32(dst, le.Uint32(factor))
				copy(dst[factorBytes:], src[:stored])
			}
			row += n
		}
		return nil
	}}
}
