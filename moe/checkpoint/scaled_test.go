package checkpoint_test

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/format/safetensors"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/moe"
)

// The sizes of qwen3_moe_fp8, and how the names of its experts start.
const (
	fp8Experts, fp8Hidden = 3, 256
	fp8Owner              = "model.layers.0.mlp.experts."
)

// A scheme is a way to store a matrix as codes and scales.
type scheme struct {
	codes, scales safetensors.DType
	suffix        string // of the scales' name
	tile          [2]int
}

var (
	blockFP8    = scheme{safetensors.E4M3, safetensors.F32, ".weight_scale_inv", [2]int{128, 128}}
	lowFP8      = scheme{safetensors.E4M3, safetensors.E8M0, ".scale", [2]int{48, 256}}
	deepSeekFP4 = scheme{safetensors.I8, safetensors.E8M0, ".scale", [2]int{1, 32}}
)

// random returns matrices of the given shape, and the values that they stand for.
func (s scheme) random(rng *rand.Rand, matrices, rows, cols int) (codes, scales variant.Tensor, values []float32) {
	down, across := (rows+s.tile[0]-1)/s.tile[0], (cols+s.tile[1]-1)/s.tile[1]
	factors, exponents := make([]float32, matrices*down*across), make([]byte, matrices*down*across)
	for i := range factors {
		exponents[i] = byte(110 + rng.IntN(20))
		factors[i] = float32(math.Ldexp(1, int(exponents[i])-127))
	}
	switch scales = variant.Floats(factors, matrices, down, across); s.scales {
	case safetensors.E8M0:
		scales.DType, scales.Data = s.scales, exponents
	case safetensors.BF16:
		scales.DType, scales.Data = s.scales, nil
		for _, factor := range factors {
			scales.Data = binary.LittleEndian.AppendUint16(scales.Data, quant.ToBrain(factor))
		}
	}
	codes = variant.Tensor{DType: s.codes, Shape: []int{matrices, rows, cols}}
	if s.codes == safetensors.I8 {
		codes.Shape[2] /= 2
	}
	for range matrices * rows * codes.Shape[2] {
		codes.Data = append(codes.Data, byte(rng.Uint32()))
	}
	for i := range matrices * rows * cols {
		var v float32
		if s.codes == safetensors.I8 {
			code := codes.Data[i/2] >> (i % 2 * 4)
			v = []float32{0, 0.5, 1, 1.5, 2, 3, 4, 6}[code&7] * (1 - float32(code&8)/4)
		} else {
			v = quant.FromE4M3(codes.Data[i])
		}
		values = append(values, v*factors[(i/cols/rows*down+i/cols%rows/s.tile[0])*across+i%cols/s.tile[1]])
	}
	return codes, scales, values
}

// withoutFP8 returns qwen3_moe_fp8 less its quantised matrices, for experts of the given width.
func withoutFP8(t testing.TB, width int) *variant.Model {
	m := variant.Hub(t, "qwen3_moe_fp8")
	for name, x := range m.Tensors {
		if x.DType == safetensors.E4M3 {
			m.Take(name)
			m.Take(name + "_scale_inv")
		}
	}
	m.Config["moe_intermediate_size"] = width
	return m
}

// fp8Module describes part i%3 of expert i/3.
func fp8Module(i, width int) (name string, rows, cols int) {
	name = fmt.Sprint(fp8Owner, i/3, []string{".gate_proj", ".up_proj", ".down_proj"}[i%3])
	if moe.Part(i%3) == moe.Down {
		return name, fp8Hidden, width
	}
	return name, width, fp8Hidden
}

// wideScaled returns a layer of wide experts in a scheme or, given the zero one, in float32.
func wideScaled(t testing.TB, s scheme) moe.Layer {
	const width = 8192
	m, rng := withoutFP8(t, width), rand.New(rand.NewPCG(1, 2))
	for i := range 3 * fp8Experts {
		if module, rows, cols := fp8Module(i, width); s == (scheme{}) {
			m.Tensors[module+".weight"] = variant.Floats(make([]float32, rows*cols), rows, cols)
		} else {
			m.Config["quantization_config"] = object{"quant_method": "fp8", "weight_block_size": s.tile}
			m.Tensors[module+".weight"], m.Tensors[module+s.suffix], _ = s.random(rng, 1, rows, cols)
		}
	}
	return layer(t, open(t, m.Save()), 0)
}

func TestCodesAndScalesAreReadAsOneMatrix(t *testing.T) {
	for name, c := range map[string]struct {
		scheme
		width    int
		stacked  bool
		up, down moe.Type
	}{
		"FP8":                 {blockFP8, 384, false, moe.F8_APART, moe.F8_APART},
		"fused, stacked":      {scheme{safetensors.E4M3, safetensors.BF16, "", [2]int{128, 128}}, 256, true, moe.F8_APART, moe.F8_APART},
		"ragged tiles":        {blockFP8, 160, false, moe.F8_APART, moe.F32},
		"fused within a tile": {blockFP8, 160, true, moe.F8_BLOCK, moe.F32},
		"large tiles":         {scheme{safetensors.E4M3, safetensors.E8M0, ".scale", [2]int{256, 256}}, 384, true, moe.F8_APART, moe.F8_APART},
		"low tiles":           {lowFP8, 128, false, moe.F8_BLOCK, moe.F8_BLOCK},
		"FP4":                 {deepSeekFP4, 96, false, moe.MXFP4_APART, moe.MXFP4_APART},
		"FP4, fused, stacked": {deepSeekFP4, 96, true, moe.MXFP4_APART, moe.MXFP4_APART},
	} {
		t.Run(name, func(t *testing.T) {
			m, rng := withoutFP8(t, c.width), rand.New(rand.NewPCG(1, 2))
			m.Config["quantization_config"] = object{"quant_method": "fp8", "weight_block_size": c.tile}
			var want [moe.Down + 1][]float32 // every expert's
			if c.stacked {
				var both []float32
				m.Tensors[fp8Owner+"gate_up_proj"], m.Tensors[fp8Owner+"gate_up_proj_scale_inv"], both = c.random(rng, fp8Experts, 2*c.width, fp8Hidden)
				m.Tensors[fp8Owner+"down_proj"], m.Tensors[fp8Owner+"down_proj_scale_inv"], want[moe.Down] = c.random(rng, fp8Experts, fp8Hidden, c.width)
				for i, half := range slices.Collect(slices.Chunk(both, c.width*fp8Hidden)) {
					want[i%2] = append(want[i%2], half...)
				}
			}
			for i := 0; i < 3*fp8Experts && !c.stacked; i++ {
				module, rows, cols := fp8Module(i, c.width)
				var values []float32
				m.Tensors[module+".weight"], m.Tensors[module+c.suffix], values = c.random(rng, 1, rows, cols)
				want[i%3] = append(want[i%3], values...)
			}

			l := layer(t, open(t, m.Save()), 0)
			if l.FFN.Gate != c.up || l.FFN.Up != c.up || l.FFN.Down != c.down {
				t.Fatalf("the types are %v, %v and %v", l.FFN.Gate, l.FFN.Up, l.FFN.Down)
			}
			for i := range 3 * fp8Experts {
				expert, part := i/3, moe.Part(i%3)
				if got := partValues(t, l.FFN, l.Source, fp8Hidden, expert, part); !slices.Equal(got, want[part][expert*len(got):][:len(got)]) {
					t.Errorf("part %d of expert %d has other values", part, expert)
				}
				typ := []moe.Type{c.up, c.up, c.down}[part]
				wantExtent(t, l, expert, part, quant.Apart(typ))
				wantExtent(t, l, expert, moe.GateScales+part, typ == moe.MXFP4_APART)
			}
		})
	}
}

func TestDenseMatricesAndSharedExpertsAreJoined(t *testing.T) {
	const query, shared = "model.layers.0.self_attn.q_proj", "layers.0.ffn.shared_experts.w2"
	rng := rand.New(rand.NewPCG(1, 2))
	for typ, s := range map[moe.Type]scheme{moe.F8_BLOCK: blockFP8, moe.MXFP4: deepSeekFP4} {
		m := variant.Hub(t, "qwen3_moe_fp8")
		m.Take(query + blockFP8.suffix)
		var want []float32
		m.Tensors[query+".weight"], m.Tensors[query+s.suffix], want = s.random(rng, 1, fp8Hidden, fp8Hidden)
		c := open(t, m.Save())
		matrix, err := c.Matrix("blk.0.attn_q.weight", fp8Hidden, fp8Hidden)
		check(t, err)
		got, err := c.Vector("blk.0.attn_q.weight", fp8Hidden, fp8Hidden)
		if check(t, err); matrix.Type != typ || !slices.Equal(got, want) {
			t.Errorf("a matrix of %v is read as %v, or with other values", typ, matrix.Type)
		}
	}
	m := variant.Hub(t, "deepseek_v4")
	m.Tensors[shared+".weight"], m.Tensors[shared+".scale"], _ = deepSeekFP4.random(rng, 1, 32, 64)
	if l := layer(t, open(t, m.Save()), 0); l.Shared.FFN.Down != moe.MXFP4 || l.FFN.Down != moe.MXFP4_APART {
		t.Errorf("the shared expert is %v, and the routed ones are %v", l.Shared.FFN.Down, l.FFN.Down)
	}
}

// scalesInAShard saves a folder with the scales in a shard of their own, and returns that file's path.
func scalesInAShard(t *testing.T, family string) string {
	codes, scales, homes := variant.Hub(t, family), variant.Hub(t, family), object{}
	for name := range codes.Tensors {
		if strings.HasSuffix(name, blockFP8.suffix) || strings.HasSuffix(name, deepSeekFP4.suffix) {
			homes[name] = "scales.safetensors"
			codes.Take(name)
		} else {
			homes[name] = "codes.safetensors"
			scales.Take(name)
		}
	}
	dir := codes.Save()
	index, err := json.Marshal(object{"weight_map": homes})
	check(t, err)
	put(t, filepath.Join(dir, "model.safetensors.index.json"), index)
	check(t, os.Rename(filepath.Join(dir, "model.safetensors"), filepath.Join(dir, "codes.safetensors")))
	check(t, os.Rename(filepath.Join(scales.Save(), "model.safetensors"), filepath.Join(dir, "scales.safetensors")))
	return filepath.Join(dir, "scales.safetensors")
}

func TestScalesMayLieInAnotherShardWhichIsWatchedToo(t *testing.T) {
	for _, family := range []string{"qwen3_moe_fp8", "deepseek_v4"} {
		shard := scalesInAShard(t, family)
		sameLogits(t, shard, family+"/hf")
		l := layer(t, open(t, shard), 0)
		wantExtent(t, l, 1, moe.Up, true)
		wantExtent(t, l, 1, moe.UpScales, l.FFN.Up == moe.MXFP4_APART)

		source := l.Source.(moe.CheckedSource)
		check(t, source.Check())
		check(t, os.Chtimes(shard, time.Time{}, time.Now().Add(time.Hour)))
		reference.Refused(t, source.Check(), shard, "changed while in use")
		check(t, os.Truncate(shard, 100))
		reference.Refused(t, source.Check(), shard, "has 100")
		reference.Refused(t, source.ReadExpert(1, moe.UpScales, 0, make([]byte, 4)), shard, "cut short")
	}
}

func TestCodesAndScalesThatDoNotGoTogetherAreRefused(t *testing.T) {
	const codes = "model.layers.0.self_attn.q_proj.weight"
	const scales = codes + "_scale_inv"
	for phrase, change := range map[string]func(m *variant.Model){
		"no scales":            func(m *variant.Model) { m.Take(scales) },
		"neither FP8 nor FP4":  func(m *variant.Model) { m.Tensors[codes] = variant.Floats(make([]float32, 256*256), 256, 256) },
		"call for [2 2]":       func(m *variant.Model) { m.Tensors[scales] = variant.Floats(make([]float32, 2), 2, 1) },
		"not that of a matrix": func(m *variant.Model) { m.Tensors[codes] = variant.Tensor{DType: safetensors.E4M3, Data: []byte{1}} },
		"scales of type F32": func(m *variant.Model) {
			m.Tensors[codes] = variant.Tensor{DType: safetensors.I8, Shape: []int{256, 256}, Data: m.Take(codes).Data}
		},
		"weight_block_size": func(m *variant.Model) {
			m.Config["quantization_config"] = object{"quant_method": "fp8", "weight_block_size": []int{128, 0}}
		},
	} {
		m := variant.Hub(t, "qwen3_moe_fp8")
		change(m)
		refused(t, m.Save(), phrase)
	}
}
