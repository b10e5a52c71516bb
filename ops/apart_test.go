package ops_test

import (
	"bytes"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"gorgonia.org/gorgonia"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

// apartLayers returns a layer from a file for each type that keeps its scales apart.
func apartLayers(t *testing.T) map[moe.Type]moe.Layer {
	factored, rng := variant.GGUF(t, "qwen3_moe"), rand.New(rand.NewPCG(1, 2))
	for _, module := range []string{"blk.1.ffn_gate_exps", "blk.1.ffn_up_exps"} {
		shape := factored.Take(module + ".weight").Shape
		factored.Tensors[module+".weight"] = variant.Tensor{Type: moe.NVFP4, Shape: shape, Data: quant.Random(moe.NVFP4, shape[0]*shape[1]*shape[2], rng)}
		factored.Tensors[module+".scale"] = variant.Floats(floats(random(rng.Uint64(), shape[0])), shape[0])
	}
	down := factored.Take("blk.1.ffn_down_exps.weight") // quantised too, so that the CPU can share with a GPU
	factored.Tensors["blk.1.ffn_down_exps.weight"] = variant.Tensor{Type: moe.Q8_0, Shape: down.Shape, Data: quant.Random(moe.Q8_0, len(down.Values()), rng)}

	layers := map[moe.Type]moe.Layer{}
	for typ, path := range map[moe.Type]string{
		moe.F8_APART: reference.Path(t, "models", "qwen3_moe_fp8", "hf"), moe.MXFP4_APART: reference.Path(t, "models", "deepseek_v4", "hf"),
		moe.NVFP4_APART: factored.Save(),
	} {
		ckpt := must(checkpoint.Open(path))
		t.Cleanup(func() { check(t, ckpt.Close()) })
		if layers[typ] = must(ckpt.Layer(ckpt.Layers() - 1)); layers[typ].FFN.Up != typ {
			t.Fatalf("%s has experts of %v, want %v", path, layers[typ].FFN.Up, typ)
		}
	}
	return layers
}

// heldExperts has each matrix of each expert.
type heldExperts [][moe.Down + 1][]byte

func (h heldExperts) ReadExpert(expert int, part moe.Part, offset int, dst []byte) error {
	copy(dst, h[expert][part][offset:])
	return nil
}

// joined returns a copy of a layer that has its scales within its blocks.
func joined(t *testing.T, l moe.Layer) moe.Layer {
	held, apart := make(heldExperts, l.Experts), l.FFN
	for i, typ := range []*moe.Type{&l.FFN.Gate, &l.FFN.Up, &l.FFN.Down} {
		part, cols := moe.Part(i), []int{l.Hidden, l.Hidden, apart.Width}[i]
		for e := range held {
			blocks, scales := make([]byte, apart.Size(l.Hidden, part)), make([]byte, apart.Size(l.Hidden, moe.GateScales+part))
			check(t, l.Source.ReadExpert(e, part, 0, blocks))
			if held[e][part] = blocks; !quant.Apart(*typ) {
				continue
			}
			check(t, l.Source.ReadExpert(e, moe.GateScales+part, 0, scales))
			rows := slices.Collect(slices.Chunk(blocks, quant.Size(*typ, cols)))
			for row, bare := range rows {
				rows[row] = make([]byte, quant.Size(quant.Joined(*typ), cols))
				quant.Join(*typ, rows[row], bare, scales[quant.ScaleOffset(*typ, cols, row, 0):])
			}
			held[e][part] = slices.Concat(rows...)
		}
		*typ = quant.Joined(*typ)
	}
	l.Source = held
	return l
}

// A countingSource counts its reads of matrices, which are those that went neither in place nor directly.
type countingSource struct {
	moe.FileSource
	reads atomic.Int64
}

func (s *countingSource) ReadExpert(expert int, part moe.Part, offset int, dst []byte) error {
	if part <= moe.Down {
		s.reads.Add(1)
	}
	return s.FileSource.ReadExpert(expert, part, offset, dst)
}

// promptAndSteps returns a layer's results for a prompt, and then for single tokens.
func promptAndSteps(t *testing.T, rt *ops.Runtime, l moe.Layer) []float32 {
	layer := must(rt.NewMoE(l))
	s := newStackOf(rt, l.Hidden, layer, layer)
	results := s.run(t, random(0, 9, l.Hidden))
	for seed := range uint64(12) {
		results = append(results, s.run(t, random(seed, 1, l.Hidden))...)
	}
	return results
}

func TestExpertsWithScalesApartStreamAsTheyLieToTheBitsOfJoinedOnes(t *testing.T) {
	layers, most := apartLayers(t), ops.ExpertShare(0.7)
	tiers := map[string][]ops.Option{
		"resident":     {ops.ExpertShare(1)},
		"ring":         {ops.ExpertMemory(0), ops.HostMemory(0)},
		"direct":       {most, ops.HostMemory(0), ops.DirectIO()},
		"second cache": {ops.ExpertMemory(0), ops.HostShare(0.5)},
		"pinned":       {most, ops.HostShare(1), ops.NoShareMisses()},
		"shared":       {most, ops.HostShare(1), ops.ShareMisses()},
	}
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for typ, l := range layers {
			want := promptAndSteps(t, newRuntime(t, dev), joined(t, l))
			for tier, opts := range tiers {
				t.Run(typ.String()+"/"+tier, func(t *testing.T) {
					var log bytes.Buffer
					rt := newRuntime(t, dev, append(opts, ops.Logger(slog.New(slog.NewTextHandler(&log, nil))))...)
					counted, source := l, &countingSource{FileSource: l.Source.(moe.FileSource)}
					counted.Source = source
					wantBits(t, "the layer", promptAndSteps(t, rt, counted), want)

					// A system may refuse either way of reading, but then it says so.
					pinned := (tier == "pinned" || tier == "shared") && !dev.Info().Integrated && !strings.Contains(log.String(), "cannot be pinned")
					direct := tier == "direct" && !strings.Contains(log.String(), "O_DIRECT was refused")
					if reads := source.reads.Load(); (reads == 0) != (pinned || direct) {
						t.Errorf("%d reads of matrices went through the source", reads)
					}
					if cache := rt.Stats().Cache; pinned && (cache.Source.Bytes > 0 || (cache.Diverted > 0) != (tier == "shared")) {
						t.Errorf("%+v", cache)
					}
				})
			}
		}
	})
}

func TestAdaptersAndGradientsPassThroughScalesApartToTheSameBits(t *testing.T) {
	layers := apartLayers(t)
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for typ, l := range layers {
			rt := newRuntime(t, dev, ops.ExpertShare(0.7))
			results := func(l moe.Layer) []float32 {
				const rank = 2
				held := make(heldExperts, l.Experts)
				for e := range held {
					held[e][moe.AdapterA] = reference.Bytes(floats(random(uint64(e), rank, l.Hidden)))
					held[e][moe.AdapterB] = reference.Bytes(floats(random(uint64(e), l.FFN.Width, rank)))
				}
				up := moe.Adapter{Rank: rank, Inputs: l.Hidden, Outputs: l.FFN.Width, Experts: l.Experts, Scale: 0.1, Source: held}
				layer := must(must(rt.NewMoE(l)).Adapt(moe.LayerAdapters{Routed: moe.FFNAdapters{Up: up}}))
				adapted := runBare(t, must(ops.MoE(input(gorgonia.NewGraph(), "x", random(2, 5, l.Hidden)), layer)))
				return append(adapted, inputGradient(t, rt, l, 5)...)
			}
			wantBits(t, typ.String(), results(l), results(joined(t, l)))
		}
	})
}
