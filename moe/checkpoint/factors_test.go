package checkpoint_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/moe"
)

func TestAGGUFsFactorsScaleTheirMatrices(t *testing.T) {
	const experts, attention = "blk.1.ffn_up_exps", "blk.2.attn_q"
	for typ, apart := range map[moe.Type]moe.Type{moe.NVFP4: moe.NVFP4_APART, moe.F8_E4M3: moe.F8_APART} {
		m, rng := variant.ReadGGUF(t, reference.Gopher(t)), rand.New(rand.NewPCG(1, 2))
		want := map[string][]float32{}
		for _, module := range []string{experts, attention} {
			x := m.Take(module + ".weight")
			n, each := len(x.Values()), x.Shape[len(x.Shape)-2]*x.Shape[len(x.Shape)-1]
			x.Type, x.Data = typ, quant.Random(typ, n, rng)
			values, factors := x.Values(), make([]float32, n/each)
			for i := range values {
				factors[i/each] = float32(3+i/each) / 8 // short enough for exact products
				values[i] *= factors[i/each]
			}
			m.Tensors[module+".weight"], want[module] = x, values
			m.Tensors[module+".scale"] = variant.Floats(factors, len(factors))
			m.Tensors[module+".input_scale"] = m.Tensors[module+".scale"]
		}

		c := open(t, m.Save())
		l, shape := layer(t, c, 1), m.Tensors[attention+".weight"].Shape
		if l.FFN.Up != apart {
			t.Fatalf("experts of %v with factors are read as %v", typ, l.FFN.Up)
		}
		var got []float32
		for expert := range l.Experts {
			got = append(got, partValues(t, l.FFN, l.Source, l.Hidden, expert, moe.Up)...)
			wantExtent(t, l, expert, moe.Up, true)
		}
		dense, err := c.Vector(attention+".weight", shape...)
		if check(t, err); !slices.Equal(got, want[experts]) || !slices.Equal(dense, want[attention]) {
			t.Errorf("%v with factors has other values", typ)
		}
		if slices.Contains(c.Weights(), attention+".scale") {
			t.Errorf("the factor of %v is listed as a weight", typ)
		}

		m.Tensors[experts+".scale"] = variant.Floats([]float32{1, 2}, 2)
		refused(t, m.Save(), experts+".scale")
	}
}
