package cuda

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// described is a GPU of which only the description can be had, which is all that lowering needs.
type described struct {
	device.Device
	info device.Info
}

func (d described) Info() device.Info { return d.info }

// randomChain returns some of the operations that one launch can take, with products of any types.
func randomChain(random *rand.Rand) (ops []kernel.Op) {
	tokens, decode := []int{1, 2, 8, 33, 100, 500}[random.IntN(6)], random.IntN(2) == 0
	width := []int{256, 2048, 16 << 10}[random.IntN(3)]
	var last device.Ptr
	array := func() device.Ptr {
		last += 1 << 32
		return last
	}
	x := array()
	then := func(op kernel.Op, out device.Ptr) {
		if random.IntN(3) > 0 {
			ops, x = append(ops, op), out
		}
	}
	out := [...]device.Ptr{array(), array(), array()}
	then(&kernel.Combine{Results: x, Out: out[0], Tokens: tokens, TopK: 2, Width: width}, out[0])
	then(&kernel.Binary{Kind: kernel.Add, A: x, B: array(), Out: out[1], N: tokens * width}, out[1])
	then(&kernel.RMSNorm{X: x, Weight: array(), Out: out[2], Rows: tokens, Width: width}, out[2])
	for range 1 + random.IntN(4) {
		w := kernel.Matrix{Type: []quant.Type{quant.F32, quant.F16, quant.Q4_K}[random.IntN(3)], Rows: 64 << random.IntN(5), Cols: width, Data: array()}
		product := &kernel.MatMul{W: w, X: x, Out: array(), Tokens: tokens, Exact: random.IntN(3) == 0, Decode: decode}
		ops = append(ops, product)
		if random.IntN(3) == 0 {
			ops = append(ops, &kernel.Route{Routing: kernel.Routing{Experts: w.Rows, TopK: 2}, Logits: product.Out, IDs: array(), Weights: array(), Tokens: tokens})
		}
	}
	return ops
}

func TestFusedLaunchesPointWithinTheScratchThatWasAskedFor(t *testing.T) {
	const base = device.Ptr(0x5c7a << 48)
	random, pointers := rand.New(rand.NewPCG(1, 2)), 0
	for _, info := range []device.Info{
		{Processors: 40, Capability: 75, MaxShared: 64 << 10},
		{Processors: 132, Capability: 90, MaxShared: 227 << 10},
	} {
		b := New(described{info: info})
		for trial := range 1000 {
			ops := randomChain(random)
			size := b.Scratch(ops)
			launches, err := b.Lower(nil, ops, kernel.Workspace{Scratch: base})
			if err != nil {
				t.Fatal(err)
			}
			for _, k := range launches {
				for word := range slices.Chunk(k.Params[:len(k.Params)&^7], 8) {
					p := device.Ptr(binary.LittleEndian.Uint64(word))
					if p>>48 != base>>48 {
						continue
					}
					if pointers++; p >= base.Add(size) {
						t.Fatalf("trial %d: %s points at byte %d of %d", trial, k.Name, p-base, size)
					}
				}
			}
		}
	}
	if pointers == 0 {
		t.Error("no launch used scratch memory")
	}
}
