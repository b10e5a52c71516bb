package devicetest

import (
	"bytes"
	"os"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// Conformance checks a device against the contract of package device. Each subtest calls open for
// a device of its own, and closes it. Only a CPU device is poisoned on purpose, since a GPU would
// be lost to the whole process.
func Conformance(t *testing.T, open func(t *testing.T) device.Device) {
	for _, c := range []struct {
		name string
		test func(*rig)
	}{
		{"it describes itself", describesItself},
		{"allocations are aligned and apart", allocationsAreAlignedAndApart},
		{"copies go in every direction", copiesGoInEveryDirection},
		{"a batch of copies keeps its place in the stream", batchKeepsItsPlace},
		{"a fill sets only its range", fillSetsOnlyItsRange},
		{"a registered file can be read", registeredFileCanBeRead},
		{"bad calls fail and do no harm", badCallsDoNoHarm},
		{"use after close is an error", useAfterCloseIsAnError},
		{"a stream keeps its order", streamKeepsItsOrder},
		{"launch keeps no arguments", launchKeepsNoArguments},
		{"streams run beside the host and each other", streamsRunConcurrently},
		{"work proceeds with nobody waiting", workProceedsUnattended},
		{"an unrecorded event is done", unrecordedEventIsDone},
		{"an event leaves out later work", eventLeavesOutLaterWork},
		{"a wait outlives its event", waitOutlivesItsEvent},
		{"closing a stream waits for its work", closeWaitsForWork},
		{"goroutines hand buffers between streams", goroutinesHandBuffersOver},
		{"a graph runs at each launch and no sooner", graphRunsAtEachLaunchAndNoSooner},
		{"a graph keeps its place in the stream", graphKeepsItsPlace},
		{"a graph can wait for the host", graphCanWaitForTheHost},
		{"a graph outlives its stream", graphOutlivesItsStream},
		{"a bad graph fails and does no harm", badGraphDoesNoHarm},
		{"graphs are captured beside other calls", capturesRunBesideOtherCalls},
		{"parallel runs each task once", onCPU(parallelRunsEachTaskOnce)},
		{"a panic poisons the device", onCPU(panicPoisons)},
	} {
		t.Run(c.name, func(t *testing.T) { c.test(newRig(t, open(t))) })
	}
}

func onCPU(test func(*rig)) func(*rig) {
	return func(r *rig) {
		if r.dev.Info().Kind != device.CPU {
			r.Skip("only for a CPU")
		}
		test(r)
	}
}

func describesItself(r *rig) {
	if info := r.dev.Info(); info.Name == "" || info.Processors < 1 || info.Kind == device.CUDA && info.MaxShared < 48<<10 {
		r.Errorf("info is %+v", info)
	}
	free, total, err := r.dev.Memory()
	if err != nil || free <= 0 || free > total {
		r.Errorf("memory: %d of %d bytes free, error %v", free, total, err)
	}
	for _, priority := range []device.Priority{device.Normal, device.High} {
		s, err := r.dev.NewStream(priority)
		r.ok(err)
		if s.Device() != r.dev || s.Priority() != priority {
			r.Errorf("a stream of priority %d reports priority %d and a %T", priority, s.Priority(), s.Device())
		}
		r.ok(s.Close())
	}
	r.ok(r.dev.Load(probeModule), r.dev.Load(probeModule))
}

func allocationsAreAlignedAndApart(r *rig) {
	s, sizes := r.stream(), []int{1, 255, 4097, 3<<20 + 1}
	var ptrs []device.Ptr
	for i, n := range sizes {
		ptrs = append(ptrs, r.alloc(n))
		r.ok(s.Fill(ptrs[i], byte(i+1), n))
	}
	for i, n := range sizes {
		back := r.pinned(n)
		if ptrs[i]%device.Alignment != 0 || back.Ptr%device.Alignment != 0 || len(back.Bytes) != n {
			r.Errorf("%d bytes came at %#x, and %d pinned at %#x", n, ptrs[i], len(back.Bytes), back.Ptr)
		}
		r.ok(s.Copy(back.Ptr, ptrs[i], n), s.Sync())
		if bytes.Count(back.Bytes, []byte{byte(i + 1)}) != n {
			r.Errorf("the allocation of %d bytes lost its contents", n)
		}
	}
}

func copiesGoInEveryDirection(r *rig) {
	for _, n := range []int{0, 1, 1000, 2<<20 + 3} {
		s, in, mid, out := r.stream(), r.pinned(n+1), r.pinned(n+1), r.pinned(n+2)
		a, b := r.alloc(n+3), r.alloc(n+1)
		copy(in.Bytes, pattern(n))
		r.ok(s.Copy(a.Add(3), in.Ptr, n), s.Copy(b, a.Add(3), n), s.Copy(mid.Ptr, b, n), s.Copy(out.Ptr.Add(1), mid.Ptr, n), s.Sync())
		if !bytes.Equal(out.Bytes[1:n+1], pattern(n)) || out.Bytes[0] != 0 || out.Bytes[n+1] != 0 {
			r.Errorf("%d bytes came back changed, or changed their neighbours", n)
		}
	}
}

func batchKeepsItsPlace(r *rig) {
	const pieces, n = 40, 1001
	s, in, out, p := r.stream(), r.pinned(pieces*n), r.pinned(pieces*n), r.alloc(pieces*n)
	copy(in.Bytes, pattern(pieces*n))
	want, batch := pattern(pieces*n), make([]device.Transfer, pieces)
	for i := range batch {
		batch[i] = device.Transfer{Dst: p.Add(i * n), Src: in.Ptr.Add(i * n), Bytes: n - i%3*n/2}
		clear(want[i*n+batch[i].Bytes : (i+1)*n])
	}
	r.ok(s.Fill(p, 0, pieces*n), device.CopyAll(s, batch), device.CopyAll(s, nil), s.Copy(out.Ptr, p, pieces*n), s.Sync())
	if !bytes.Equal(out.Bytes, want) {
		r.Errorf("the batch's bytes came back changed, or changed their neighbours")
	}
}

func fillSetsOnlyItsRange(r *rig) {
	const n = 1<<20 + 5
	s, p, back := r.stream(), r.alloc(n), r.pinned(n)
	r.ok(s.Fill(p, 0, n), s.Fill(p.Add(1), 7, n-3), s.Fill(p, 9, 0), s.Copy(back.Ptr, p, n), s.Fill(back.Ptr.Add(n-1), 8, 1), s.Sync())
	if want := append(append([]byte{0}, bytes.Repeat([]byte{7}, n-3)...), 0, 8); !bytes.Equal(back.Bytes, want) {
		r.Errorf("the bytes start with %v and end with %v", back.Bytes[:4], back.Bytes[n-4:])
	}
}

func registeredFileCanBeRead(r *rig) {
	page := os.Getpagesize()
	data := pattern(3*page + 100)
	s, mapping, p, back := r.stream(), r.mapping(data), r.alloc(len(data)), r.pinned(len(data))
	r.fails(nil, errorOf(r.dev.Register(mapping[1:])), errorOf(r.dev.Register(nil)))
	mem, err := r.dev.Register(mapping)
	if errors.Is(err, device.ErrOutOfMemory) {
		r.Skipf("this system does not pin files there: %v", err)
	}
	r.ok(err)
	r.fails(nil, errorOf(r.dev.Register(mapping[page:])), r.dev.FreePinned(mem))

	n := len(data) - 4
	r.ok(s.Copy(p, mem.Ptr.Add(4), n), s.Copy(back.Ptr.Add(4), p, n))
	r.ok(s.Launch(probe{Dst: back.Ptr, Src: mem.Ptr, N: 1}.kernel()), s.Sync())
	if !bytes.Equal(mem.Bytes, data) || !bytes.Equal(back.Bytes[4:], data[4:]) || words(back.Bytes)[0] != 3*words(data)[0] {
		r.Error("the file's bytes came back changed")
	}
	r.ok(r.dev.Unregister(mem))
	r.fails(nil, r.dev.Unregister(mem))
}

type foreignEvent struct{ device.Event }

func badCallsDoNoHarm(r *rig) {
	d, s, p, c := r.dev, r.stream(), r.alloc(64), r.cell()
	r.fails(device.ErrOutOfMemory, errorOf(d.Alloc(1<<50)))
	r.fails(nil, errorOf(d.Alloc(0)), errorOf(d.Alloc(-1)), errorOf(d.AllocPinned(0)), errorOf(d.NewStream(7)))
	r.fails(nil, d.Free(0), d.Free(p.Add(1)), d.Free(c.Ptr), d.FreePinned(device.Pinned{}), d.Unregister(c.Pinned))
	r.fails(nil, s.Copy(p, 0, 4), s.Copy(0, p, 4), s.Copy(p, c.Ptr, -1), s.Copy(p, p.Add(8), 16), s.Fill(0, 0, 4), s.Fill(p, 0, -1))
	r.fails(nil, s.Launch(device.Kernel{Name: "empty"}), s.Record(nil), s.Wait(foreignEvent{}))
	freed, err := d.Alloc(1)
	r.ok(err, d.Free(freed))
	r.fails(nil, d.Free(freed))

	r.ok(s.Launch(), s.Launch(c.step(5)), s.Sync())
	r.expect(c, 5)
}

func useAfterCloseIsAnError(r *rig) {
	s, err := r.dev.NewStream(device.Normal)
	r.ok(err)
	e, err := r.dev.NewEvent()
	r.ok(err)
	r.ok(e.Close())
	r.fails(device.ErrClosed, s.Record(e), s.Wait(e), e.Sync(), errorOf(e.Done()))
	r.ok(s.Close())
	r.fails(device.ErrClosed, s.Copy(0, 0, 0), s.Fill(0, 0, 0), s.Launch(), s.Sync())
	r.ok(e.Close(), s.Close(), r.dev.Close())
	r.fails(device.ErrClosed, errorOf(r.dev.Alloc(1)), errorOf(r.dev.AllocPinned(1)), errorOf(r.dev.NewStream(device.Normal)), errorOf(r.dev.NewEvent()))
}
