package devicetest

import (
	"cmp"
	"errors"
	"math"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/host"
)

func TestTheHostFaultsOnADiscreteAddress(t *testing.T) {
	r := newRig(t, Discrete(host.New()))
	p := r.alloc(4)
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recover() == nil || r.dev.Info().Integrated {
			t.Error("the device shares the host's memory")
		}
	}()
	fill(unsafe.Slice((*byte)(unsafe.Add(nil, uintptr(p))), 4), 1)
}

func TestFreshDiscreteMemoryHoldsNaNs(t *testing.T) {
	r := newRig(t, Discrete(host.New()))
	s, c := r.stream(), r.cell()
	r.ok(s.Copy(c.Ptr, r.alloc(4000).Add(3996), 4), s.Sync())
	if v := math.Float32frombits(c.get()); !math.IsNaN(float64(v)) {
		t.Errorf("it holds %v", v)
	}
}

func TestDiscreteChecksEveryAddressWhenItIsUsed(t *testing.T) {
	reads := func(p device.Ptr, n int) device.Kernel {
		return device.Kernel{Name: "reader", Run: func(h device.Host) { h.Bytes(p, n) }}
	}
	for name, c := range map[string]struct {
		queue func(r *rig, s device.Stream) error
		want  string
	}{
		"a kernel within the padding": {func(r *rig, s device.Stream) error { return s.Launch(reads(r.alloc(20), 32)) }, ""},
		"a kernel past the padding":   {func(r *rig, s device.Stream) error { return s.Launch(reads(r.alloc(20), 33)) }, "out of bounds"},
		"a copy past the end":         {func(r *rig, s device.Stream) error { return s.Copy(r.alloc(64), r.pinned(20).Ptr, 21) }, "out of bounds"},
		"a fill before the start":     {func(r *rig, s device.Stream) error { return s.Fill(r.alloc(20).Add(-1), 0, 1) }, "no live allocation"},
		"a write to a registered file": {func(r *rig, s device.Stream) error {
			mem, err := r.dev.Register(r.mapping(pattern(8)))
			return cmp.Or(err, s.Fill(mem.Ptr, 0, 8))
		}, "read-only"},
		"memory freed under queued work": {func(r *rig, s device.Stream) error {
			gate := r.cell()
			defer gate.set(1)
			p, err := r.dev.Alloc(4)
			return cmp.Or(err, s.Launch(r.cell().stepAfter(gate, 0)), s.Fill(p, 0, 4), r.dev.Free(p))
		}, "use after free"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, Discrete(host.New()))
			s := r.stream()
			r.ok(c.queue(r, s))
			if err := s.Sync(); c.want == "" {
				r.ok(err)
			} else if !errors.Is(err, device.ErrContextPoisoned) || !strings.Contains(err.Error(), c.want) {
				t.Errorf("got %v, want a poisoning with %q", err, c.want)
			}
		})
	}
}

func TestDelayExposesMissingWaits(t *testing.T) {
	r := newRig(t, Delay(host.New(), 1))
	a, b, shared, seen := r.stream(), r.stream(), r.cell(), r.cell()
	write := func(s device.Stream) error { return s.Fill(shared.Ptr, 1, 1) }
	read := func(s device.Stream) error { return s.Copy(seen.Ptr, shared.Ptr, 4) }
	for name, c := range map[string]struct {
		program func()
		wrong   uint32
	}{
		"a reader does not wait for the writer": {func() { r.ok(write(a), read(b)) }, 0},
		"a writer does not wait for the reader": {func() { r.ok(read(a), write(b)) }, 1},
		"the host does not wait for the reader": {func() { r.ok(read(a)); shared.set(1) }, 1},
	} {
		const rounds = 200
		exposed := 0
		for range rounds {
			shared.set(0)
			c.program()
			r.ok(a.Sync(), b.Sync())
			if seen.get() == c.wrong {
				exposed++
			}
		}
		t.Logf("%s: exposed in %d of %d rounds", name, exposed, rounds)
		if exposed < rounds*3/4 {
			t.Fail()
		}
	}
}

func TestDelayReportsWorkLeftAtClose(t *testing.T) {
	for range 100 { // the work starts by itself if this goroutine is held up
		r := newRig(t, Delay(host.New(), 1))
		s, err := r.dev.NewStream(device.Normal)
		r.ok(err, s.Fill(0, 0, 0))
		if r.dev.Close() != nil {
			return
		}
	}
	t.Error("Close never complained")
}

// useEverything makes each call that can fail, and releases what it gets.
func useEverything(d device.Device) error {
	p, err := d.Alloc(4)
	if err != nil {
		return err
	}
	defer d.Free(p) //nolint:errcheck // a failure shows as a leak
	mem, err := d.AllocPinned(4)
	if err != nil {
		return err
	}
	defer d.FreePinned(mem) //nolint:errcheck // a failure shows as a leak
	e, err := d.NewEvent()
	if err != nil {
		return err
	}
	defer e.Close()
	s, err := d.NewStream(device.Normal)
	if err != nil {
		return err
	}
	defer s.Close()
	k := cell{mem}.step(1)
	_, _, err = d.Memory()
	return cmp.Or(err, d.Load(probeModule), s.Fill(p, 0, 4), s.Copy(mem.Ptr, p, 4), s.Launch(k, k),
		s.Record(e), s.Wait(e), errorOf(e.Done()), e.Sync(), s.Sync(), runOnce(s, []device.Kernel{k, k}))
}

func TestFaultyFailsEachCallInTurn(t *testing.T) {
	const calls = 17
	for n := range calls + 1 {
		f := Watch(t, Delay(Discrete(host.New()), 1))
		f.FailAt(n)
		if err := useEverything(f); errors.Is(err, ErrInjected) != (n < calls) || f.Fired() != (n < calls) {
			t.Errorf("failing call %d gave %v", n, err)
		}
		f.FailAt(-1)
		before := f.Calls()
		if err := useEverything(f); err != nil || f.Calls()-before != calls {
			t.Errorf("after call %d failed, %d calls gave %v", n, f.Calls()-before, err)
		}
		f.PoisonAt(n)
		for range 2 {
			if err := useEverything(f); n < calls && !errors.Is(err, device.ErrContextPoisoned) {
				t.Errorf("poisoning call %d gave %v", n, err)
			}
		}
	}
}

func TestAFailedLaunchOfAGraphHasQueuedHalfOfIt(t *testing.T) {
	f := NewFaulty(Delay(host.New(), 1))
	r := newRig(t, f)
	s, c := r.stream(), r.cell()
	g := r.capture(s, c.step(1), c.step(2))
	r.fails(nil, g.Launch(newRig(t, NewFaulty(host.New())).stream()))
	f.FailAt(0)
	r.fails(ErrInjected, g.Launch(s))
	r.ok(s.Sync())
	r.expect(c, 1)
	r.ok(g.Launch(s), s.Sync())
	r.expect(c, 14)
}

func TestFaultyLimitsMemoryAndListsLeaks(t *testing.T) {
	f := NewFaulty(host.New())
	r := newRig(t, f)
	f.LimitMemory(1000)
	f.LimitPinned(100)
	r.alloc(600)
	r.pinned(100)
	s := r.stream()
	r.event()
	r.capture(s, probe{N: 1}.kernel())
	r.fails(device.ErrOutOfMemory, errorOf(f.Alloc(401)), errorOf(f.AllocPinned(1)), errorOf(f.Register(r.mapping(pattern(1)))))
	if free, total, err := f.Memory(); free != 400 || total != 1000 || err != nil {
		t.Errorf("%d of %d bytes are free, with error %v", free, total, err)
	}
	want := []string{"device allocation of 600 bytes (call 0)", "pinned allocation of 100 bytes (call 1)", "stream (call 2)", "event (call 3)", "graph (call 4)"}
	if !slices.Equal(f.Leaks(), want) || f.Live() != (Usage{1, 600, 1, 100, 1, 1, 1}) || f.Calls("Alloc", "Register") != 3 {
		t.Errorf("leaks %q, usage %+v", f.Leaks(), f.Live())
	}
	f.LimitMemory(-1)
	r.alloc(401)
}

// BenchmarkLayerStep times the calls of one MoE layer with a miss, on the strictest CPU device.
func BenchmarkLayerStep(b *testing.B) {
	d := NewFaulty(Delay(Discrete(host.New()), 1))
	defer d.Close()
	compute, loader := must(d.NewStream(device.Normal)), must(d.NewStream(device.Normal))
	loaded, read, slot, mem := must(d.NewEvent()), must(d.NewEvent()), must(d.Alloc(4)), must(d.AllocPinned(4))
	k := probe{Dst: slot, Src: slot, N: 1}.kernel()
	for b.Loop() {
		check(b, cmp.Or(loader.Wait(read), loader.Copy(slot, mem.Ptr, 4), loader.Record(loaded),
			compute.Wait(loaded), compute.Launch(k, k, k, k), compute.Record(read), compute.Sync()))
	}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
