package devicetest

import (
	"cmp"
	"sync"
	"time"

	"github.com/sluice/sluice/device"
)

func (r *rig) capture(s device.Stream, kernels ...device.Kernel) device.Graph {
	r.Helper()
	g, err := device.Capture(s, kernels)
	r.ok(err)
	r.atEnd(g.Close)
	return g
}

func graphRunsAtEachLaunchAndNoSooner(r *rig) {
	a, b, c := r.stream(), r.stream(), r.cell()
	g, empty := r.capture(a, c.step(1), c.step(2)), r.capture(a)
	r.ok(empty.Launch(a), a.Sync())
	r.expect(c, 0)
	for i, s := range []device.Stream{a, a, b, a} {
		c.set(uint32(i))
		r.ok(g.Launch(s), s.Sync())
		r.expect(c, 9*uint32(i)+5)
	}
}

func graphKeepsItsPlace(r *rig) {
	s, e, c, gate := r.stream(), r.event(), r.cell(), r.cell()
	r.ok(s.Launch(c.stepAfter(gate, 1)))
	g := r.capture(s, c.step(2), c.step(3)) // which neither waits for that kernel nor takes it in
	r.ok(g.Launch(s), s.Record(e), s.Launch(c.step(4)))
	time.Sleep(grace)
	if r.done(e) || c.get() != 0 {
		r.Error("a graph has overtaken a held kernel")
	}
	gate.set(1)
	r.ok(s.Sync())
	r.expect(c, 58)
	c.set(0)
	r.ok(g.Launch(s), s.Sync())
	r.expect(c, 9)
}

func graphCanWaitForTheHost(r *rig) {
	s, asked, answered, c := r.stream(), r.cell(), r.cell(), r.cell()
	g := r.capture(s, asked.step(1), c.stepAfter(answered, 2))
	r.ok(g.Launch(s))
	r.eventually("the graph's first kernel has run", func() bool { return asked.get() == 1 })
	r.expect(c, 0)
	answered.set(1)
	r.ok(s.Sync())
	r.expect(c, 2)
}

func graphOutlivesItsStream(r *rig) {
	a, b, c := r.stream(), r.stream(), r.cell()
	g := r.capture(a, c.step(7))
	r.ok(a.Close())
	r.fails(device.ErrClosed, g.Launch(a))
	r.ok(g.Launch(b), b.Sync(), g.Close(), g.Close())
	r.expect(c, 7)
}

func badGraphDoesNoHarm(r *rig) {
	s, c := r.stream(), r.cell()
	g, err := device.Capture(s, []device.Kernel{c.step(1), {Name: "empty"}})
	if err == nil { // a device may leave its checks to the launch
		err = g.Launch(s)
		r.ok(s.Sync(), g.Close())
	}
	r.fails(nil, err)
	c.set(0)
	r.ok(r.capture(s, c.step(5)).Launch(s), s.Sync())
	r.expect(c, 5)
}

// A GPU's driver refuses some calls while a capture is under way, or lets them spoil it.
func capturesRunBesideOtherCalls(r *rig) {
	const goroutines, rounds, length = 4, 10, 100
	var wg sync.WaitGroup
	defer wg.Wait()
	for range goroutines {
		s, c := r.stream(), r.cell()
		kernels, want := make([]device.Kernel, length), uint32(0)
		for i := range uint32(length) {
			kernels[i], want = c.step(i), 3*want+i
		}
		wg.Go(func() {
			for range rounds {
				c.set(0)
				if err := cmp.Or(runOnce(s, kernels), churn(r.dev)); err != nil {
					r.Error(err)
					return
				}
				r.expect(c, want)
			}
		})
	}
}

func runOnce(s device.Stream, kernels []device.Kernel) error {
	g, err := device.Capture(s, kernels)
	if err != nil {
		return err
	}
	return cmp.Or(g.Launch(s), s.Sync(), g.Close())
}

// churn makes the calls that may wait for a whole device.
func churn(d device.Device) error {
	p, err := d.Alloc(4 << 20)
	if err != nil {
		return err
	}
	mem, err := d.AllocPinned(4)
	if err != nil {
		return cmp.Or(err, d.Free(p))
	}
	return cmp.Or(d.Load(&device.Module{Name: probeModule.Name, PTX: probeModule.PTX}), d.Free(p), d.FreePinned(mem))
}
