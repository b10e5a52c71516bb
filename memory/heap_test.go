package memory

import (
	"math"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
)

const heapMiB = 1 << 20

var errHeapTest = errors.New("refused by the test")

// A heapRig is a heap of the real geometry and a stream, with calls that fail the test on error.
type heapRig struct {
	*Heap
	t testing.TB
	s device.Stream
}

func newHeapRig(t testing.TB, dev device.Device, cfg HeapConfig) heapRig {
	r := heapRig{NewHeap(dev, cfg), t, newHeapStream(t, dev)}
	t.Cleanup(func() { heapOK(t, r.Close()) })
	return r
}

func newHostHeapRig(t testing.TB, cfg HeapConfig) heapRig { return newHeapRig(t, heapHost(t), cfg) }

func heapHost(t testing.TB) device.Device {
	dev := host.New()
	t.Cleanup(func() { heapOK(t, dev.Close()) })
	return dev
}

func (r heapRig) on(s device.Stream) heapRig { return heapRig{r.Heap, r.t, s} }

// touched allocates a block and uses it once.
func (r heapRig) touched(n int) Handle {
	r.t.Helper()
	h, err := r.Alloc(r.s, n)
	heapOK(r.t, err)
	r.address(h)
	return h
}

func (r heapRig) hold(h Handle) device.Ptr {
	r.t.Helper()
	ptr, err := r.Use(h, r.s)
	heapOK(r.t, err)
	return ptr
}

func (r heapRig) address(h Handle) device.Ptr {
	r.t.Helper()
	defer r.Done(h)
	return r.hold(h)
}

func (r heapRig) free(handles ...Handle) {
	r.t.Helper()
	for _, h := range handles {
		heapOK(r.t, r.Free(h))
	}
}

func (r heapRig) cleanup() int {
	r.t.Helper()
	moved, err := r.Cleanup(r.s)
	heapOK(r.t, err)
	return moved
}

func (r heapRig) wantShape(want ArenaShape) {
	r.t.Helper()
	if got := r.Shape(); got != want {
		r.t.Fatalf("the shape is %+v, want %+v", got, want)
	}
}

// layer allocates and frees as one layer of a graph does, with tensors of about n bytes.
func (r heapRig) layer(n int) {
	x := r.touched(n)
	q, k := r.touched(2*n), r.touched(n/4)
	r.free(k)
	y := r.touched(n)
	r.free(q, x)
	r.free(r.touched(n+n/2), y)
}

func TestHeapSteadyStateCallsNeitherDeviceNorAllocator(t *testing.T) {
	dev := heapHost(t)
	spy := newHeapSpy(t, dev)
	r := newHeapRig(t, dev, HeapConfig{}).on(spy)
	token := func() { r.layer(8 << 10); r.layer(600 << 10) }
	token()
	token()
	calls, pages := spy.calls(), r.Stats().DeviceAllocs
	if allocs := testing.AllocsPerRun(10000, token); allocs != 0 {
		t.Errorf("a token makes %v Go allocations", allocs)
	}
	if spy.calls() != calls || r.Stats().DeviceAllocs != pages {
		t.Errorf("%d stream calls and %d pages after warming up", spy.calls()-calls, r.Stats().DeviceAllocs-pages)
	}
}

func TestHeapKeepsBusyStreamsOutOfEachOthersSmallPages(t *testing.T) {
	dev := heapHost(t)
	a, b := newHeapSpy(t, dev), newHeapSpy(t, dev)
	r := newHeapRig(t, dev, HeapConfig{})
	r.on(a).touched(100)
	for range 100 {
		r.on(a).layer(8 << 10)
		r.on(b).layer(8 << 10)
	}
	if a.calls()+b.calls() != 0 {
		t.Errorf("the streams were made to meet: %+v and %+v", a, b)
	}
}

func TestHeapHandsMemoryToAnotherStreamWithOneEvent(t *testing.T) {
	dev := heapHost(t)
	a, b := newHeapSpy(t, dev), newHeapSpy(t, dev)
	r := newHeapRig(t, dev, HeapConfig{})
	r.on(a).layer(8 << 10)
	for range 10 {
		r.on(b).layer(8 << 10)
	}
	if a.records != 1 || b.waits != 1 || a.calls()+b.calls() != 2 || r.Stats().DeviceAllocs != 1 {
		t.Errorf("want one page, one Record and one Wait, got %+v, %+v and %+v", r.Stats(), a, b)
	}
}

func TestHeapReusesFreedMemoryOnlyAfterTheLastHold(t *testing.T) {
	r := newHostHeapRig(t, HeapConfig{})
	h := r.touched(1000)
	ptr := r.hold(h)
	r.hold(h)
	_, err := r.Guard(h)
	heapOK(t, err)
	r.free(h)
	for _, letGo := range []func(Handle){r.Done, r.Unguard, r.Done} {
		other := r.touched(1000)
		if r.address(other) == ptr {
			t.Fatal("memory was reused while held")
		}
		r.free(other)
		letGo(h)
	}
	if r.address(r.touched(1000)) != ptr {
		t.Error("memory was not reused after the last hold")
	}
}

func TestHeapRefusesStaleAndForeignHandles(t *testing.T) {
	r := newHostHeapRig(t, HeapConfig{})
	stale := r.touched(100)
	r.free(stale)
	heir := r.touched(100) // takes over the record of stale
	r.hold(heir)
	for _, h := range []Handle{stale, newHostHeapRig(t, HeapConfig{}).touched(100)} {
		_, useErr := r.Use(h, r.s)
		_, guardErr := r.Guard(h)
		for _, err := range []error{useErr, guardErr, r.Free(h)} {
			if !errors.Is(err, ErrStaleHandle) {
				t.Errorf("got %v, want ErrStaleHandle", err)
			}
		}
		r.Done(h)
		r.Unguard(h)
	}
	if r.free(heir); r.Stats().Blocks != 1 {
		t.Error("a stale handle ended the use of its heir")
	}
}

func TestHeapTakesOddSizesCalmly(t *testing.T) {
	r := newHostHeapRig(t, HeapConfig{})
	none := r.touched(0)
	if mem, err := r.Guard(none); none != (Handle{}) || r.address(none) != 0 || mem.Ptr != 0 || err != nil {
		t.Errorf("zero bytes gave %v, at %v: %v", none, mem.Ptr, err)
	}
	r.free(none)
	if _, err := r.Alloc(r.s, -1); err == nil {
		t.Error("a negative size was accepted")
	}
	for _, n := range []int{maxRequest, math.MaxInt} {
		if _, err := r.Alloc(r.s, n); !errors.Is(err, device.ErrOutOfMemory) {
			t.Errorf("%d bytes: %v", n, err)
		}
	}
	if _, err := r.Use(r.touched(1), nil); err == nil {
		t.Error("a use on no stream was accepted")
	}
	if r.Stats().PageSize != heapMiB {
		t.Errorf("refused requests set the page size to %d", r.Stats().PageSize)
	}
}

func TestHeapSmallAndDedicatedBlocksLeaveThePageSizeAlone(t *testing.T) {
	r := newHostHeapRig(t, HeapConfig{})
	r.touched(64 << 10)
	weight, err := r.AllocDedicated(5*heapMiB + 1)
	heapOK(t, err)
	r.wantShape(ArenaShape{})
	if s := r.Stats(); s.PageSize != heapMiB || s.SmallBytes != heapMiB || s.DedicatedBytes != 5*heapMiB+256 {
		t.Errorf("%+v", s)
	}
	if r.free(weight); r.Stats().HeldBytes != heapMiB {
		t.Errorf("a freed dedicated block is still held: %+v", r.Stats())
	}
}

func TestHeapOutdatedPoolsServeNothingAndReturnPagesAsTheyEmpty(t *testing.T) {
	r := newHostHeapRig(t, HeapConfig{})
	old := r.touched(heapMiB / 4)
	r.wantShape(ArenaShape{CurrentPages: 1})
	r.touched(2 * heapMiB)
	r.touched(heapMiB / 4) // would fit beside old
	r.wantShape(ArenaShape{CurrentPages: 2, OutdatedPools: 1, OutdatedPages: 1})
	r.free(old)
	r.wantShape(ArenaShape{CurrentPages: 2})
}

func TestHeapReturnsAPromptsPagesWhileDecoding(t *testing.T) {
	r := newHostHeapRig(t, HeapConfig{})
	r.layer(8 * heapMiB)
	for r.stats.Allocs < 2*defaultHeapGeometry.sweepEvery+10 {
		r.layer(8 << 10)
	}
	if held := r.Stats().HeldBytes; held != heapMiB {
		t.Errorf("%d bytes are held, want one small page", held)
	}
}

func TestHeapForgetsClosedStreams(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		r := newHeapRig(t, dev, HeapConfig{})
		weight := r.touched(100)
		for range 200 {
			s := newHeapStream(t, dev)
			r.on(s).address(weight)
			r.on(s).layer(8 << 10)
			heapOK(t, s.Close())
		}
		if lines, users := len(r.lines.byStream), len(weight.block.users); lines > 20 || users > 20 {
			t.Errorf("the heap remembers %d streams, and the block %d", lines, users)
		}
	})
}

func TestHeapIsUnusableAfterClose(t *testing.T) {
	ledger := NewLedger(0)
	r := newHostHeapRig(t, HeapConfig{Ledger: ledger})
	h := r.touched(heapMiB)
	r.hold(h)
	heapOK(t, r.Close())
	r.Done(h)
	_, allocErr := r.Alloc(r.s, 1)
	_, useErr := r.Use(h, r.s)
	_, cleanupErr := r.Cleanup(r.s)
	for _, err := range []error{allocErr, useErr, cleanupErr, r.Free(h)} {
		if !errors.Is(err, device.ErrClosed) {
			t.Errorf("got %v, want ErrClosed", err)
		}
	}
	if ledger.Held() != 0 || ledger.Peak() != heapMiB {
		t.Errorf("the ledger holds %d, and peaked at %d", ledger.Held(), ledger.Peak())
	}
}

func TestPinnedBufferIsOneMemoryUnderTwoNames(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		if _, err := NewPinnedBuffer(dev, 0); err == nil {
			t.Error("a buffer of no bytes was accepted")
		}
		buf, err := NewPinnedBuffer(dev, 1000)
		heapOK(t, err)
		s := newHeapStream(t, dev)
		heapOK(t, s.Fill(buf.DevicePtr(), 7, 1000))
		heapOK(t, s.Sync())
		if b := buf.Bytes(); len(b) != 1000 || b[0] != 7 || b[999] != 7 {
			t.Errorf("the host sees %d bytes, from %d to %d", len(b), b[0], b[len(b)-1])
		}
		heapOK(t, buf.Close())
		heapOK(t, buf.Close())
		if buf.Bytes() != nil || buf.DevicePtr() != 0 {
			t.Error("a closed buffer still gives out its memory")
		}
	})
}

// BenchmarkHeapSameStream times the life of a tensor while a few others are alive.
func BenchmarkHeapSameStream(b *testing.B) {
	r := newHostHeapRig(b, HeapConfig{})
	var alive [4]Handle
	for i := 0; b.Loop(); i++ {
		h, err := r.Alloc(r.s, 4096<<(i%3))
		if err == nil {
			_, err = r.Use(h, r.s)
			r.Done(h)
		}
		if err != nil || r.Free(alive[i%4]) != nil {
			b.Fatal("a call failed:", err)
		}
		alive[i%4] = h
	}
}

func TestHeapReleasesEverythingOnAPoisonedDevice(t *testing.T) {
	dev := devicetest.Watch(t, host.New())
	r := newHeapRig(t, dev, HeapConfig{})
	r.outdate(2, 600<<10)
	dev.PoisonAt(0)
	if _, err := r.Cleanup(r.s); !errors.Is(err, device.ErrContextPoisoned) {
		t.Errorf("got %v, want ErrContextPoisoned", err)
	}
	if heapOK(t, r.Close()); dev.Live().Allocations != 0 {
		t.Errorf("left behind: %v", dev.Leaks())
	}
}

func TestHeapReportsWhatAFullDeviceHasFree(t *testing.T) {
	dev := devicetest.Watch(t, host.New())
	dev.LimitMemory(3 * heapMiB)
	r := newHeapRig(t, dev, HeapConfig{})
	r.touched(2 * heapMiB)
	r.touched(768 << 10) // has to do with less than a whole page
	_, err := r.Alloc(r.s, 5*heapMiB)
	var oom *OutOfMemoryError
	if !errors.As(err, &oom) || *oom != (OutOfMemoryError{Wanted: 5 * heapMiB, Held: 2816 << 10, Free: 256 << 10}) {
		t.Errorf("got %v", err)
	}
	r.wantShape(ArenaShape{CurrentPages: 2})
}
