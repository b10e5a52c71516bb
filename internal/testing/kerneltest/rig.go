package kerneltest

import (
	"bytes"
	"cmp"
	"math/rand/v2"
	"reflect"
	"slices"
	"sync"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

const (
	// garbage surrounds every buffer and fills scratch. It reads as NaN in every float format, so a
	// stray read shows in the result as a stray write does in the canary.
	garbage     = 0xff
	canaryBytes = device.Alignment
	// poison fills outputs. It differs from garbage so that "never written" differs from NaN.
	poison     = 0xfe
	poisonBits = 0xfefefefe

	stagingBytes = 1 << 20
)

// A Rig allocates arrays on one device and runs lists of operations on them. Any error ends the
// test. Two rigs that are asked for the same random arrays make the same ones.
type Rig struct {
	tb      testing.TB
	dev     device.Device
	backend kernel.Backend
	stream  device.Stream
	staging device.Pinned
	source  *rand.PCG
	rng     *rand.Rand
	drawn   draws // or nil

	joins    bool // weights that would keep their scales apart are of their joined type instead
	skew     int  // how far past an aligned address arrays of float32 and int32 start
	buffers  []*buffer
	counters device.Ptr

	pins  []device.Pinned
	spare device.Pinned // what is left of the last of them
}

// A buffer is an allocation that holds one array between two canaries.
type buffer struct {
	base, ptr device.Ptr
	size      int
	constant  []byte  // what it must still hold at the end, if anything
	result    *result // how to compare it, if it is a result
}

// NewRig returns a rig whose memory is released when the test ends.
func NewRig(tb testing.TB, dev device.Device, backend kernel.Backend) *Rig {
	tb.Helper()
	r := &Rig{tb: tb, dev: dev, backend: backend, source: rand.NewPCG(1, 2)}
	r.rng = rand.New(r.source)
	var err error
	r.stream, err = dev.NewStream(device.Normal)
	r.must(err)
	r.staging, err = dev.AllocPinned(stagingBytes)
	r.must(err)
	tb.Cleanup(r.release)
	r.counters = r.Bytes(make([]byte, kernel.CounterBytes))
	return r
}

// release ignores errors, because a poisoned device has already failed the test.
func (r *Rig) release() {
	if r.stream == nil {
		return
	}
	_ = r.stream.Close()
	_ = r.dev.FreePinned(r.staging)
	for _, p := range r.pins {
		_ = r.dev.FreePinned(p)
	}
	for _, b := range r.buffers {
		_ = r.dev.Free(b.base)
	}
	*r = Rig{} // a finished test holds on to its cleanups, and would to all the arrays
}

func (r *Rig) must(err error) {
	r.tb.Helper()
	if err != nil {
		r.tb.Fatal(err)
	}
}

// Stream returns the stream that the rig runs everything on.
func (r *Rig) Stream() device.Stream { return r.stream }

// Rand returns the source of the rig's random arrays.
func (r *Rig) Rand() *rand.Rand { return r.rng }

func (r *Rig) alloc(size, skew int) *buffer {
	total := canaryBytes + skew + size + canaryBytes
	base, err := r.dev.Alloc(total)
	r.must(err)
	b := &buffer{base: base, ptr: base.Add(canaryBytes + skew), size: size}
	r.buffers = append(r.buffers, b)
	r.must(r.stream.Fill(base, garbage, total))
	return b
}

// pinned returns n bytes of garbage in pinned memory, which is too slow to allocate in small amounts.
func (r *Rig) pinned(n int) device.Pinned {
	size := n - n%device.Alignment + device.Alignment
	if len(r.spare.Bytes) < size {
		var err error
		r.spare, err = r.dev.AllocPinned(max(size, stagingBytes))
		r.must(err)
		r.pins = append(r.pins, r.spare)
	}
	p := device.Pinned{Bytes: r.spare.Bytes[:n], Ptr: r.spare.Ptr}
	r.spare = device.Pinned{Bytes: r.spare.Bytes[size:], Ptr: r.spare.Ptr.Add(size)}
	copy(p.Bytes, bytes.Repeat([]byte{garbage}, n))
	return p
}

func (r *Rig) write(p device.Ptr, data []byte) {
	for len(data) > 0 {
		n := copy(r.staging.Bytes, data)
		r.must(r.stream.Copy(p, r.staging.Ptr, n))
		r.must(r.stream.Sync())
		p, data = p.Add(n), data[n:]
	}
}

// read overwrites data, which it grows as needed.
func (r *Rig) read(data []byte, p device.Ptr, size int) []byte {
	data = slices.Grow(data[:0], size)
	for len(data) < size {
		n := min(size-len(data), stagingBytes)
		r.must(r.stream.Copy(r.staging.Ptr, p.Add(len(data)), n))
		r.must(r.stream.Sync())
		data = append(data, r.staging.Bytes[:n]...)
	}
	return data
}

// Read returns the n values at p.
func (r *Rig) Read(p device.Ptr, n int) []float32 { return download[float32](r, p, n) }

// Lower returns the launches for ops, with a fresh scratch of just the size that they ask for.
func (r *Rig) Lower(ops ...kernel.Op) []device.Kernel {
	r.tb.Helper()
	ws := kernel.Workspace{Counters: r.counters}
	if n := r.backend.Scratch(ops); n > 0 {
		ws.Scratch = r.alloc(n, 0).ptr
	}
	launches, err := r.backend.Lower(nil, ops, ws)
	r.must(err)
	for _, op := range ops {
		value := reflect.ValueOf(op).Elem()
		for field, v := range value.Fields() {
			if p, ok := v.Interface().(device.Ptr); ok {
				r.name(p, value.Type().Name()+"."+field.Name)
			}
		}
	}
	return launches
}

// name says what failures call the result at p, if there is one and it has no name yet.
func (r *Rig) name(p device.Ptr, name string) {
	for _, b := range r.buffers {
		if b.ptr == p && b.result != nil {
			b.result.name = cmp.Or(b.result.name, name)
		}
	}
}

// Run runs ops as one list, and waits for them.
func (r *Rig) Run(ops ...kernel.Op) {
	r.tb.Helper()
	r.launch(r.Lower(ops...))
}

// replay is Run through a graph.
func (r *Rig) replay(ops ...kernel.Op) {
	r.tb.Helper()
	g, err := device.Capture(r.stream, r.Lower(ops...))
	r.must(err)
	r.must(cmp.Or(g.Launch(r.stream), r.stream.Sync(), g.Close()))
}

func (r *Rig) launch(launches []device.Kernel) {
	r.tb.Helper()
	if err := cmp.Or(r.stream.Launch(launches...), r.stream.Sync()); err != nil {
		r.tb.Fatalf("in %v: %v", generate(len(launches), func(i int) string { return launches[i].Name }), err)
	}
}

// Time runs ops once to warm up and then b.N times, with no wait in between.
func (r *Rig) Time(b *testing.B, ops ...kernel.Op) {
	launches := r.Lower(ops...)
	r.launch(launches)
	b.ResetTimer()
	for range b.N {
		r.must(r.stream.Launch(launches...))
	}
	r.must(r.stream.Sync())
	b.StopTimer()
	b.ReportMetric(float64(len(launches)), "launches")
}

var readBuffers = sync.Pool{New: func() any { return new([]byte) }}

// collect returns the rig's results in the order they were allocated, after checking that nothing
// else has changed: no canary, no input and no counter.
func (r *Rig) collect() []result {
	r.tb.Helper()
	var results []result
	kept := readBuffers.Get().(*[]byte)
	defer readBuffers.Put(kept)
	for i, b := range r.buffers {
		before := int(b.ptr - b.base)
		all := r.read(*kept, b.base, before+b.size+canaryBytes)
		*kept = all
		data := all[before : before+b.size]
		if !allGarbage(all[:before]) || !allGarbage(all[before+b.size:]) {
			r.tb.Errorf("something wrote just outside buffer %d, of %d bytes", i, b.size)
		}
		if b.constant != nil && !bytes.Equal(data, b.constant) {
			r.tb.Errorf("buffer %d, of %d bytes, has changed (buffer 0 is the counters)", i, b.size)
		}
		if b.result != nil {
			results = append(results, b.result.holding(slices.Clone(data)))
		}
	}
	return results
}

func allGarbage(data []byte) bool { return bytes.Count(data, []byte{garbage}) == len(data) }
