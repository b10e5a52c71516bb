package checkpoint_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/checkpoint"
)

func TestBothFormatsGiveTheSameLayers(t *testing.T) {
	for _, family := range reference.Families {
		t.Run(family, func(t *testing.T) {
			hub := reference.Path(t, "models", family, "hf")
			sameLayers(t, hub, family)
			a, b := open(t, hub), open(t, reference.Path(t, "models", family, "model.gguf"))
			want := checkpoint.Config{Family: family, Hidden: 64, Vocabulary: 320, Context: b.Config().Context}
			name := "Hf"
			if slices.Contains([]string{"qwen3_next", "minimax_m2", "gemma4", "qwen4_exp", "deepseek_v4", "glm_moe_dsa", "glm5_next"}, family) {
				name, want.Hidden = family, 32
			}
			if a.Config() != want {
				t.Errorf("the folder is %+v, want %+v", a.Config(), want)
			}
			if want.Name = name; b.Config() != want {
				t.Errorf("the GGUF is %+v, want %+v", b.Config(), want)
			}
		})
	}
}

func TestALeadingDenseLayerHasOnlyASharedExpert(t *testing.T) {
	l := layer(t, open(t, reference.Path(t, "models", "glm4_moe", "hf")), 0)
	if l.Experts != 0 || l.Shared == nil || l.Shared.FFN.Width != 96 {
		t.Errorf("the layer is %+v", l)
	}
}

func TestAGGUFMayFuseGateAndUp(t *testing.T) {
	m := variant.GGUF(t, "qwen3_5_moe")
	m.Tensors["blk.1.ffn_gate_up_exps.weight"] = join(1, m.Take("blk.1.ffn_gate_exps.weight"), m.Take("blk.1.ffn_up_exps.weight"))
	sameLayers(t, m.Save(), "qwen3_5_moe")
}

func TestAnOldGGUFHasATensorForEachExpertAndVersion2(t *testing.T) {
	m := variant.GGUF(t, "mixtral")
	for _, name := range []string{"blk.0.ffn_gate", "blk.0.ffn_up", "blk.0.ffn_down"} {
		unstack(m, m.Take(name+"_exps.weight"), name+".%d.weight")
	}
	path := m.Save()
	file, err := os.ReadFile(path)
	check(t, err)
	file[len(gguf.Magic)] = 2
	check(t, os.WriteFile(path, file, 0o644))
	sameLayers(t, path, "mixtral")
}

func TestAnOldGGUFNeedNotStateItsWidths(t *testing.T) {
	m := variant.GGUF(t, "qwen2_moe")
	delete(m.Metadata, "qwen2moe.expert_feed_forward_length")
	delete(m.Metadata, "qwen2moe.expert_shared_feed_forward_length")
	sameLayers(t, m.Save(), "qwen2_moe")
}

func TestAGGUFMayHaveAnyAlignment(t *testing.T) {
	for _, alignment := range []int{1, 24, 4096} {
		m := variant.GGUF(t, "gpt_oss")
		m.Metadata["general.alignment"] = gguf.Uint(alignment)
		sameLayers(t, m.Save(), "gpt_oss")
	}
}

func TestSafetensorsMayStackOrFuseExperts(t *testing.T) {
	m := variant.Hub(t, "qwen3_moe")
	for i := range 2 {
		prefix := fmt.Sprintf("model.layers.%d.mlp.experts.", i)
		gate, up := stack(m, prefix+"%d.gate_proj.weight"), stack(m, prefix+"%d.up_proj.weight")
		m.Tensors[prefix+"down_proj"] = stack(m, prefix+"%d.down_proj.weight")
		if i == 0 {
			m.Tensors[prefix+"gate_proj"], m.Tensors[prefix+"up_proj"] = gate, up
		} else {
			m.Tensors[prefix+"gate_up_proj"] = join(1, gate, up)
		}
	}
	sameLayers(t, m.Save(), "qwen3_moe")
}

func TestSafetensorsMayBeFloat32AndFusedForEachExpert(t *testing.T) {
	m := variant.Hub(t, "qwen3_5_moe")
	prefix := "model.language_model.layers.2.mlp.experts."
	unstack(m, m.Take(prefix+"gate_up_proj"), prefix+"%d.gate_up_proj.weight")
	for name, x := range m.Tensors {
		m.Tensors[name] = variant.Floats(x.Values(), x.Shape...)
	}
	sameLayers(t, m.Save(), "qwen3_5_moe")
}

// unquantised returns gpt-oss as transformers saves it without MXFP4: interleaved and transposed.
func unquantised(t *testing.T, typ quant.Type) string {
	m, source := variant.Hub(t, "gpt_oss"), variant.GGUF(t, "gpt_oss")
	delete(m.Config, "quantization_config")
	for i := range 2 {
		for hub, names := range map[string][]string{"gate_up_proj": {"gate", "up"}, "down_proj": {"down"}} {
			var x variant.Tensor
			var values []float32
			for j, name := range names {
				x = source.Tensors[fmt.Sprintf("blk.%d.ffn_%s_exps.weight", i, name)]
				rows, cols := x.Shape[1], x.Shape[2]
				if j == 0 {
					values = make([]float32, 8*rows*cols*len(names))
				}
				for at, v := range x.Values() {
					expert, row, col := at/(rows*cols), at/cols%rows, at%cols
					values[((expert*cols+col)*rows+row)*len(names)+j] = v
				}
			}
			name := fmt.Sprintf("model.layers.%d.mlp.experts.%s", i, hub)
			m.Take(name + "_blocks")
			m.Take(name + "_scales")
			m.Tensors[name] = narrow(variant.Floats(values, 8, x.Shape[2], x.Shape[1]*len(names)), typ)
		}
	}
	return m.Save()
}

// narrow keeps the top halves of float32 values if typ is BF16.
func narrow(x variant.Tensor, typ quant.Type) variant.Tensor {
	if typ == quant.F32 {
		return x
	}
	var data []byte
	for value := range slices.Chunk(x.Data, 4) {
		data = append(data, value[2:]...)
	}
	return variant.Tensor{Type: typ, Shape: x.Shape, Data: data}
}

func TestUnquantisedGPTOSSIsTheSameModel(t *testing.T) {
	sameLayers(t, unquantised(t, quant.F32), "gpt_oss")
	sameLayers(t, unquantised(t, quant.BF16), "gpt_oss")
}

// wideGPTOSS returns one layer of one random expert, large enough to be converted in many bands.
func wideGPTOSS(t testing.TB, hidden, width int, packed bool) moe.Layer {
	m, rng := variant.Hub(t, "gpt_oss"), rand.NewChaCha8([32]byte{})
	shapes := map[string][]int{"router.weight": {1, hidden}, "experts.gate_up_proj_bias": {2 * width}, "experts.down_proj_bias": {hidden}}
	for name, shape := range map[string][2]int{"experts.gate_up_proj": {2 * width, hidden}, "experts.down_proj": {hidden, width}} {
		if packed {
			shapes[name+"_blocks"], shapes[name+"_scales"] = []int{shape[0], shape[1] / 32, 16}, []int{shape[0], shape[1] / 32}
		} else {
			shapes[name] = []int{shape[1], shape[0]}
		}
	}
	clear(m.Tensors)
	for name, shape := range shapes {
		x, size := variant.Tensor{Type: quant.BF16, Shape: shape}, 2
		if strings.HasSuffix(name, "_blocks") || strings.HasSuffix(name, "_scales") {
			x.DType, size = "U8", 1
		}
		for _, n := range shape {
			size *= n
		}
		x.Data = make([]byte, size)
		_, err := rng.Read(x.Data)
		check(t, err)
		m.Tensors["model.layers.0.mlp."+name] = x
	}
	for key, n := range map[string]int{"hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": 1, "num_local_experts": 1, "num_experts_per_tok": 1} {
		m.Config[key] = n
	}
	return layer(t, open(t, m.Save()), 0)
}

func TestAnyRangeOfAPartIsThatRangeOfTheWhole(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for _, l := range []moe.Layer{
		wideGPTOSS(t, 480, 1504, true), wideGPTOSS(t, 100, 1500, false),
		layer(t, open(t, reference.Path(t, "models", "granitemoe", "hf")), 1),
		layer(t, open(t, reference.Path(t, "models", "qwen3_moe_fp8", "hf")), 0),
	} {
		for part := range moe.Parts {
			whole := make([]byte, l.FFN.Size(l.Hidden, part))
			if len(whole) == 0 {
				continue
			}
			check(t, l.Source.ReadExpert(l.Experts-1, part, 0, whole))
			for range 40 {
				offset := rng.IntN(len(whole))
				got := make([]byte, rng.IntN(len(whole)-offset+1)>>rng.IntN(12))
				check(t, l.Source.ReadExpert(l.Experts-1, part, offset, got))
				if !bytes.Equal(got, whole[offset:][:len(got)]) {
					t.Fatalf("%d bytes at %d of part %d (%v) differ from the whole", len(got), offset, part, l.FFN.Up)
				}
			}
			reference.Refused(t, l.Source.ReadExpert(0, part, 1, whole), "outside")
			reference.Refused(t, l.Source.ReadExpert(l.Experts, part, 0, whole), "no part")
		}
	}
}

func TestExtentsHoldTheBytesOfPartsThatNeedNoConverting(t *testing.T) {
	for path, converted := range map[string]bool{"mixtral/hf": false, "deepseek_v4/hf": false, "granitemoe/hf": false, "gpt_oss/model.gguf": false, "gpt_oss/hf": true} {
		t.Run(path, func(t *testing.T) {
			l := layer(t, open(t, reference.Path(t, "models", path)), 1)
			for part := range moe.Parts {
				wantExtent(t, l, l.Experts-3, part, !converted && l.FFN.Size(l.Hidden, part) > 0)
			}
		})
	}
}

func TestVisionAndPredictionTensorsAreIgnoredWhateverTheirType(t *testing.T) {
	m := variant.Hub(t, "glm4_moe")
	for _, name := range []string{"model.visual.blocks.0.mlp.weight", "mtp.layers.0.mlp.gate.weight", "model.layers.2.eh_proj.weight"} {
		m.Tensors[name] = variant.Tensor{DType: "F8_E4M3", Shape: []int{2}, Data: []byte{1, 2}}
	}
	sameLayers(t, m.Save(), "glm4_moe")

	m = variant.GGUF(t, "glm4_moe")
	m.Metadata["glm4moe.block_count"], m.Metadata["glm4moe.nextn_predict_layers"] = gguf.Uint(3), gguf.Uint(1)
	for _, name := range []string{"v.blk.0.ffn_up.weight", "blk.2.nextn.eh_proj.weight", "blk.2.ffn_up_exps.weight"} {
		m.Tensors[name] = variant.Tensor{Type: 15, Shape: []int{256}}
	}
	sameLayers(t, m.Save(), "glm4_moe")
}

func TestTypesCountEveryByteOfTheModel(t *testing.T) {
	got := open(t, reference.Path(t, "models", "gpt_oss", "hf")).Types()
	if want := (checkpoint.TypeUsage{Type: moe.MXFP4, Tensors: 8, Bytes: 2 * 8 * 3 * 64 * 17}); len(got) != 2 || got[0].Type != moe.BF16 || got[1] != want {
		t.Errorf("the types are %+v, want BF16 and then %+v", got, want)
	}
	got = open(t, reference.Path(t, "models", "qwen3_moe_fp8", "hf")).Types()
	if want := (checkpoint.TypeUsage{Type: moe.F8_APART, Tensors: 9, Bytes: 9 * (128*256 + 2*4)}); len(got) != 3 || got[0] != want {
		t.Errorf("the types are %+v, want %+v first", got, want)
	}
}

// BenchmarkConvert reads a large expert from the page cache, in ranges as the ring does.
func BenchmarkConvert(b *testing.B) {
	for name, load := range map[string]func(b *testing.B) moe.Layer{
		"MXFP4":      func(b *testing.B) moe.Layer { return wideGPTOSS(b, 2880, 2880, true) },
		"transposed": func(b *testing.B) moe.Layer { return wideGPTOSS(b, 2880, 2880, false) },
		"FP8":        func(b *testing.B) moe.Layer { return wideScaled(b, blockFP8) },
		"joined FP8": func(b *testing.B) moe.Layer { return wideScaled(b, lowFP8) },
		"FP4":        func(b *testing.B) moe.Layer { return wideScaled(b, deepSeekFP4) },
		"verbatim":   func(b *testing.B) moe.Layer { return wideScaled(b, scheme{}) },
	} {
		b.Run(name, func(b *testing.B) {
			l, dst := load(b), make([]byte, 256<<10)
			b.SetBytes(int64(l.ExpertBytes() / l.Experts))
			for b.Loop() {
				for part := range moe.Parts {
					for at, size := 0, l.FFN.Size(l.Hidden, part); at < size; at += len(dst) {
						check(b, l.Source.ReadExpert(0, part, at, dst[:min(len(dst), size-at)]))
					}
				}
			}
		})
	}
}
