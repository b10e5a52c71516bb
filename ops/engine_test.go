package ops_test

import (
	"slices"
	"testing"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/ops"
)

func pinnedCopy(t *testing.T, e *ops.Engine, of *tensor.Dense) *tensor.Dense {
	t.Helper()
	p := tensor.New(tensor.WithEngine(e), tensor.Of(of.Dtype()), tensor.WithShape(of.Shape()...))
	check(t, e.Memcpy(p, of))
	return p
}

func TestMemcpyGoesInEveryDirection(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		const n = 600_000 // more than travels at once
		e := newRuntime(t, dev).Engine()
		places := map[string]func() tensor.Memory{
			"Go":     func() tensor.Memory { return dense(make([]float32, n), n) },
			"pinned": func() tensor.Memory { return must(e.Alloc(4 * n)) },
			"device": func() tensor.Memory { return must(e.AllocDevice(4 * n)) },
		}
		want := random(1, n)
		for from, newSrc := range places {
			for to, newDst := range places {
				src, dst, got := newSrc(), newDst(), dense(make([]float32, n), n)
				check(t, e.Memcpy(src, want))
				check(t, e.Memcpy(dst, src))
				check(t, e.Memcpy(got, must(e.Accessible(dst))))
				wantBits(t, from+" to "+to, floats(got), floats(want))
			}
			mem, got := newSrc(), random(2, n)
			check(t, e.Memset(mem, float32(1.5)))
			check(t, e.Memcpy(got, mem))
			wantBits(t, "Memset of "+from, floats(got), slices.Repeat([]float32{1.5}, n))
			e.Memclr(mem)
			check(t, e.Memcpy(got, mem))
			wantBits(t, "Memclr of "+from, floats(got), make([]float32, n))
		}
	})
}

func TestTheEngineRefusesMisuse(t *testing.T) {
	e := guarded(t).Engine()
	mem := must(e.AllocDevice(6))
	wantError(t, e.Memcpy(mem, random(1, 2)), "cannot copy 8 bytes into 6")
	wantError(t, e.Memset(mem, float32(1)), "no whole number of float32")
	wantError(t, e.Memset(mem, "text"), "with a string")
	check(t, e.Free(mem, 6))
	wantError(t, e.Free(mem, 6), "freed before")
	wantError(t, e.Memcpy(random(1, 2), mem), "was freed")
	_, err := e.Alloc(-1)
	wantError(t, err, "-1 bytes")
}

func TestTensorsOfTheEngineComputeAndLeaveNothingBehind(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		rt := newRuntime(t, dev)
		e := rt.Engine()
		for _, convert := range []func(*tensor.Dense) *tensor.Dense{func(t *tensor.Dense) *tensor.Dense { return t }, float64s} {
			a, b := convert(random(1, 3, 5)), convert(random(2, 3, 5))
			for name, f := range map[string]func(a, b any, opts ...tensor.FuncOpt) (tensor.Tensor, error){
				"Add": tensor.Add, "Sub": tensor.Sub, "Mul": tensor.Mul,
			} {
				want := floats(must(f(a, b)))
				x, y, z := pinnedCopy(t, e, a), pinnedCopy(t, e, b), pinnedCopy(t, e, b)
				wantBits(t, name, floats(must(f(x, y))), want)
				wantBits(t, name+" of a scalar", floats(must(f(x, b.Get(0)))), floats(must(f(a, b.Get(0)))))
				must(f(x, y, tensor.WithReuse(z)))
				wantBits(t, name+" into a third", floats(z), want)
				must(f(x, y, tensor.UseUnsafe()))
				wantBits(t, name+" in place", floats(x), want)
				for _, p := range []*tensor.Dense{x, y, z} {
					check(t, e.Free(p, 0))
				}
			}
		}
		if live := rt.Stats().PinnedHeap.LiveBytes; live != 0 {
			t.Errorf("%d pinned bytes are still live", live)
		}
	})
}

func TestATensorOfTheEngineServesStockOpsAndStaysPut(t *testing.T) {
	rt := guarded(t)
	x := random(1, 600, hidden) // too large for the pool of small blocks
	pinned := pinnedCopy(t, rt.Engine(), x)
	check(t, rt.Engine().Free(must(rt.Engine().Alloc(64<<20)), 0))
	if moved, shape := must(rt.Cleanup()), rt.Stats().PinnedHeap.Shape; moved != 0 || shape.OutdatedGuarded != 1 {
		t.Errorf("cleanup moved %d bytes and left %+v", moved, shape)
	}
	layer := newModel(1).load(rt)
	run := func(x *tensor.Dense) []float32 {
		return runBare(t, must(ops.MoE(must(gorgonia.Tanh(input(gorgonia.NewGraph(), "x", x))), layer)))
	}
	wantBits(t, "pinned input", run(pinned), run(x))
}

func TestFreedMemoryIsAnErrorEvenOnceItsAddressIsReused(t *testing.T) {
	const size = 4 << 20
	rt := guarded(t)
	e, host := rt.Engine(), random(1, size/4)
	for _, alloc := range []func(int64) (tensor.Memory, error){e.Alloc, e.AllocDevice} {
		freed := must(alloc(size))
		check(t, e.Free(freed, size))
		next := must(alloc(size))
		if next.Uintptr() != freed.Uintptr() {
			t.Fatal("the address was not reused")
		}
		wantError(t, e.Free(freed, size), "freed")
		wantError(t, e.Memset(freed, byte(1)), "freed")
		check(t, e.Free(next, size))
		must(rt.Cleanup()) // which unmaps it
		wantError(t, e.Memcpy(freed, host), "freed")
		wantError(t, e.Memcpy(host, freed), "freed")
	}
}
