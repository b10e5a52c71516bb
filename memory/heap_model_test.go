package memory

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/pkg/errors"
	"pgregory.net/rapid"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
)

// tinyHeap is a geometry in which a few kilobytes reach every part of the heap.
var tinyHeap = heapGeometry{smallLimit: 512, pageUnit: 2048, sweepEvery: 200}

const (
	heapWalkLargest = 24 << 10
	heapWalkBlocks  = 48
)

// A heapModelBlock is what a block ought to be: it is written once, from the probe's noise.
type heapModelBlock struct {
	handle   Handle
	n, noise int
	writer   *heapProbeStream
	freed    bool
	uses     []*heapProbeStream // those still open
	guards   int
	ptr      device.Ptr // while it has uses or guards
}

func (b *heapModelBlock) held() bool { return len(b.uses)+b.guards > 0 }

// A heapWalk takes random steps on a heap. Its reads and writes stay queued for as long as they
// can, so memory that is reused, moved or released too early shows as wrong bytes.
type heapWalk struct {
	*heapProbe
	heap   *Heap
	pick   func(n int) int
	blocks []*heapModelBlock
	limit  int // sizes are below this; it rises, so that pools keep being outdated
}

func newHeapWalk(t heapT, h *Heap, pick func(int) int, streams ...device.Stream) *heapWalk {
	return &heapWalk{heapProbe: newHeapProbe(t, h.dev, heapWalkLargest, streams...), heap: h, pick: pick, limit: 1024}
}

func (w *heapWalk) anyStream() *heapProbeStream { return w.streams[w.pick(len(w.streams))] }

func (w *heapWalk) step() {
	op := w.pick(100)
	if len(w.blocks) == 0 || op < 30 && len(w.blocks) < heapWalkBlocks {
		w.alloc()
		return
	}
	b := w.blocks[w.pick(len(w.blocks))]
	switch {
	case op < 55:
		w.free(b)
	case op < 70:
		w.use(b, w.anyStream())
		w.done(b)
	case op < 75:
		w.use(b, w.anyStream())
	case op < 77:
		w.guard(b)
	case op < 96:
		w.letGo(b)
	case op < 97:
		w.cleanup()
	case op < 98:
		w.retry(func() error { _, err := w.heap.Trim(); return err })
	case op < 99:
		w.replaceStream(w.anyStream())
	default:
		w.limit = min(w.limit+w.limit/3, heapWalkLargest)
	}
	w.blocks = slices.DeleteFunc(w.blocks, func(b *heapModelBlock) bool { return b.freed && !b.held() })
}

func (w *heapWalk) alloc() {
	b := &heapModelBlock{n: 1 + w.pick(w.limit), noise: w.pick(heapWalkLargest)}
	kind, s := w.pick(16), w.anyStream()
	if kind > 10 {
		b.n = 1 + b.n%tinyHeap.smallLimit
	}
	refused := false
	w.retry(func() (err error) {
		switch kind {
		case 0:
			b.handle, err = w.heap.AllocDedicated(b.n)
		case 1:
			b.handle, err = w.heap.Alloc(nil, b.n)
		case 2:
			b.handle, err = w.heap.Alloc(w.anyStream().Stream, b.n)
		default:
			b.handle, err = w.heap.Alloc(s.Stream, b.n)
		}
		refused = w.refused(err)
		return heapErrorUnless(refused, err)
	})
	if refused {
		return
	}
	w.blocks, b.writer = append(w.blocks, b), s
	w.use(b, s)
	w.write(s, b.ptr, b.noise, b.n)
	w.done(b)
}

// refused reports whether err is the ledger's limit at work.
func (w *heapWalk) refused(err error) bool {
	var oom *OutOfMemoryError
	return w.heap.cfg.Ledger.limit > 0 && errors.As(err, &oom)
}

func heapErrorUnless(expected bool, err error) error {
	if expected {
		return nil
	}
	return err
}

func (w *heapWalk) use(b *heapModelBlock, s *heapProbeStream) {
	if b.freed {
		if _, err := w.heap.Use(b.handle, s.Stream); !errors.Is(err, ErrStaleHandle) {
			w.t.Fatalf("using a freed block: %v", err)
		}
		return
	}
	var ptr device.Ptr
	w.retry(func() (err error) { ptr, err = w.heap.Use(b.handle, s.Stream); return err })
	w.resolved(b, ptr)
	b.uses = append(b.uses, s)
	s.open++
}

// resolved checks the address that a block is about to be held at.
func (w *heapWalk) resolved(b *heapModelBlock, ptr device.Ptr) {
	if ptr%device.Alignment != 0 || b.held() && ptr != b.ptr {
		w.t.Fatalf("a block resolved to %#x, which is unaligned or not %#x where it is held", ptr, b.ptr)
	}
	for _, other := range w.blocks {
		if other != b && other.held() && ptr < other.ptr.Add(other.n) && other.ptr < ptr.Add(b.n) {
			w.t.Fatalf("%d bytes at %#x overlap %d at %#x", b.n, ptr, other.n, other.ptr)
		}
	}
	b.ptr = ptr
}

// done queues the read that the block's latest use was for, and ends the use.
func (w *heapWalk) done(b *heapModelBlock) {
	if len(b.uses) == 0 {
		return
	}
	s := b.uses[len(b.uses)-1]
	w.order(s, b.writer)
	w.expect(s, b.ptr, b.noise, b.n)
	w.heap.Done(b.handle)
	b.uses = b.uses[:len(b.uses)-1]
	s.open--
}

func (w *heapWalk) guard(b *heapModelBlock) {
	if b.freed {
		return
	}
	var mem device.Pinned
	w.retry(func() (err error) { mem, err = w.heap.Guard(b.handle); return err })
	w.resolved(b, mem.Ptr)
	b.guards++
	if w.heap.cfg.Pinned && !bytes.Equal(mem.Bytes, w.noise.Bytes()[b.noise:][:b.n]) {
		w.t.Fatalf("the host reads wrong bytes from a guarded block of %d", b.n)
	}
}

func (w *heapWalk) letGo(b *heapModelBlock) {
	w.done(b)
	if b.guards > 0 {
		b.guards--
		w.heap.Unguard(b.handle)
	}
}

func (w *heapWalk) free(b *heapModelBlock) {
	if b.freed {
		return
	}
	w.use(b, w.anyStream())
	early := w.pick(2) == 0
	if !early {
		w.done(b)
	}
	if err := w.heap.Free(b.handle); err != nil && !w.injected(err) {
		w.t.Fatalf("Free: %v", err)
	}
	if b.freed = true; early {
		w.done(b)
	}
}

func (w *heapWalk) cleanup() {
	var s device.Stream
	if w.pick(4) > 0 {
		s = w.anyStream().Stream
	}
	w.retry(func() error { _, err := w.heap.Cleanup(s); return heapErrorUnless(w.refused(err), err) })
}

// finish reads every block back and frees it.
func (w *heapWalk) finish() {
	for _, b := range w.blocks {
		w.free(b)
		for b.held() {
			w.letGo(b)
		}
	}
	w.blocks = nil
	w.close()
}

// checkBooks compares the heap's figures and structure with the model. The walk must be alone.
func (w *heapWalk) checkBooks() {
	live, stats := 0, w.heap.Stats()
	for _, b := range w.blocks {
		live += heapRound(b.n, device.Alignment)
	}
	ledger := w.heap.cfg.Ledger
	if stats.Blocks != len(w.blocks) || stats.LiveBytes != live || stats.HeldBytes != ledger.Held() ||
		ledger.limit > 0 && ledger.Peak() > ledger.limit {
		w.t.Fatalf("%+v, but the model has %d blocks of %d bytes and the ledger %d", stats, len(w.blocks), live, ledger.Held())
	}
	for _, pool := range w.heap.pools() {
		for _, p := range pool.pages {
			if err := checkHeapPage(p); err != nil {
				w.t.Fatalf("%v", err)
			}
		}
	}
}

func checkHeapPage(p *heapPage) error {
	var end, live, holds, holes int
	for s := range p.spans() {
		switch {
		case s.offset != end || s.next != nil && s.next.prev != s:
			return fmt.Errorf("the span at %d does not follow the one that ends at %d", s.offset, end)
		case s.block != nil:
			live, holds = live+s.size, holds+s.block.uses+s.block.guards
		case s.next != nil && s.next.block == nil || !slices.Contains(p.holes, s):
			return fmt.Errorf("the hole at %d is not joined or not listed", s.offset)
		default:
			holes++
		}
		end += s.size
	}
	sorted := slices.IsSortedFunc(p.holes, func(a, b *heapSpan) int { return a.size - b.size })
	if end != p.size || live != p.live || holds != p.holds || holes != len(p.holes) || !sorted {
		return fmt.Errorf("spans of %d bytes, %d live, %d holds and %d holes in %+v", end, live, holds, holes, *p)
	}
	if live == 0 && p.pool.draining {
		return errors.New("an empty page stays in a pool that serves nothing new")
	}
	return nil
}

func heapDice(seed uint64) func(int) int { return rand.New(rand.NewPCG(seed, 1)).IntN }

func TestHeapAgreesWithItsModel(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		checkHeapProperty(t, func(t *rapid.T) {
			h := newHeap(dev, HeapConfig{
				Ledger:       NewLedger(rapid.SampledFrom([]int{0, 16 << 10, 64 << 10}).Draw(t, "limit")),
				Pinned:       rapid.Bool().Draw(t, "pinned"),
				NoRelocation: rapid.IntRange(0, 7).Draw(t, "relocation") == 7,
			}, tinyHeap)
			w := newHeapWalk(t, h, nil)
			w.limit = rapid.IntRange(1024, heapWalkLargest).Draw(t, "sizes")
			// A seed per step: rapid's own integers favour small values, and so a few kinds of step.
			for _, seed := range rapid.SliceOfN(rapid.Uint64(), 30, 300).Draw(t, "steps") {
				w.pick = heapDice(seed + uint64(h.stats.Allocs))
				w.step()
				w.checkBooks()
			}
			w.finish()
			w.retry(func() error { _, err := h.Trim(); return err })
			if stats := h.Stats(); stats.HeldBytes != 0 || stats.Shape != (ArenaShape{}) {
				t.Fatalf("an empty heap, trimmed, has %+v", stats)
			}
			w.retry(h.Close)
		})
	})
}

// steadyMemory spares each refusal the reading of the system's figures, which only its message uses.
type steadyMemory struct {
	device.Device
	free, total int
}

func (d steadyMemory) Memory() (free, total int, err error) { return d.free, d.total, nil }

func TestHeapLosesNoByteInAMillionOperations(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		// A heap's page size only ever grows, so the operations are shared out between heaps. One
		// in four is short of memory.
		const steps = 2500
		free, total, err := dev.Memory()
		heapOK(t, err)
		dev = steadyMemory{dev, free, total}
		operations, moved := 0, 0
		for seed := uint64(0); operations < heapSoakOperations(); seed++ {
			h := newHeap(dev, HeapConfig{Ledger: NewLedger([4]int{320 << 10}[seed%4])}, tinyHeap)
			w := newHeapWalk(t, h, heapDice(seed))
			for range steps {
				w.step()
			}
			w.checkBooks()
			w.finish()
			// Every block is allocated and freed, and every read has a Use and a Done.
			operations, moved = operations+2*h.stats.Allocs+2*w.reads, moved+h.stats.MovedBytes
			w.retry(h.Close)
		}
		if moved == 0 {
			t.Error("nothing was relocated")
		}
		t.Logf("%d operations moved %d bytes", operations, moved)
	})
}

func TestHeapServesManyGoroutinesOnSharedAndOwnStreams(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		shared := newHeapStream(t, dev)
		for _, cfg := range []HeapConfig{{}, {Pinned: true}, {Ledger: NewLedger(256 << 10)}} {
			var h *Heap
			cfg.Reclaim = func() error { _, err := h.Trim(); return err }
			cfg.DropGuards = cfg.Reclaim
			h = newHeap(dev, cfg, tinyHeap)
			var wg sync.WaitGroup
			for seed := range uint64(6) {
				wg.Go(func() {
					w := newHeapWalk(heapGoroutineT{t}, h, heapDice(seed), shared)
					for range 500 {
						w.step()
					}
					w.finish()
				})
			}
			wg.Wait()
			if stats := h.Stats(); stats.Blocks != 0 || stats.MovedBytes == 0 {
				t.Errorf("want no blocks left and some bytes moved, got %+v", stats)
			}
			heapOK(t, h.Close())
		}
	})
}

func TestHeapSurvivesTheFailureOfEachDeviceCall(t *testing.T) {
	for _, pinned := range []bool{false, true} {
		failEachHeapCall(t, func(t *testing.T, dev device.Device) {
			ledger := NewLedger(24 << 10)
			h := newHeap(dev, HeapConfig{Ledger: ledger, Pinned: pinned}, tinyHeap)
			w := newHeapWalk(t, h, heapDice(3))
			for i := range 80 {
				w.limit += 64
				if w.step(); i%25 == 24 {
					w.cleanup()
				}
			}
			if h.stats.MovedBytes == 0 {
				t.Error("the walk relocated nothing")
			}
			w.finish()
			if w.retry(h.Close); ledger.Held() != 0 {
				t.Errorf("the ledger still holds %d bytes", ledger.Held())
			}
		})
	}
}
