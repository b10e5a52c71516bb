package memory

import (
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/device"
)

// readTuning says how reads are spread over threads.
type readTuning struct {
	readers int
	// spin is how long a thread polls before it parks. Waking one takes about as long as a read.
	spin time.Duration
	// Small ranges put more threads on a lone expert, and large ones suit the link.
	leastRange, mostRange int
}

func tuneReads(info device.Info) readTuning {
	cores := runtime.GOMAXPROCS(0)
	t := readTuning{readers: min(max(cores-3, 4), 16), leastRange: 224 << 10, mostRange: 512 << 10}
	if cores >= 8 && info.Kind != device.CPU { // or else computing needs the cores
		t.spin = time.Millisecond
	}
	return t
}

// forDisk suits reads that wait for a disk, which needs depth and leaves the cores idle.
func (t readTuning) forDisk() readTuning {
	t.readers, t.spin = max(t.readers, 16), 0
	return t
}

// rangeSize returns the largest range worth making when so many bytes are due.
func (t readTuning) rangeSize(due int) int {
	return min(max(due/t.readers, t.leastRange), t.mostRange)
}

// A readerPool is the goroutines that work through loads, in order, a range each at a time.
//
// Its queue is a list that readers follow without a lock. A dozen of them go for a new load in the
// same microsecond, and a mutex would put most back to sleep.
type readerPool struct {
	tuning readTuning
	read   func(*expertLoad, partRange)
	head   atomic.Pointer[expertLoad] // no load before it has ranges left
	tail   *expertLoad                // guarded by the cache's lock

	parked  atomic.Int32
	wakeups chan struct{} // closed to stop the readers
	running sync.WaitGroup
}

func newReaderPool(tuning readTuning, read func(*expertLoad, partRange)) *readerPool {
	p := &readerPool{tuning: tuning, read: read, tail: new(expertLoad), wakeups: make(chan struct{}, tuning.readers)}
	p.head.Store(p.tail)
	for range tuning.readers {
		p.running.Go(p.work)
	}
	return p
}

func (p *readerPool) submit(ld *expertLoad) {
	p.tail.next.Store(ld)
	p.tail = ld
	for range min(len(ld.ranges), int(p.parked.Load())) {
		select {
		case p.wakeups <- struct{}{}:
		default: // every reader has one coming
		}
	}
}

func (p *readerPool) work() {
	debug.SetPanicOnFault(true) // a source may read a mapping whose file has shrunk
	for {
		ld := p.head.Load()
		if i := int(ld.claimed.Load()); i < len(ld.ranges) {
			if i = int(ld.claimed.Add(1)) - 1; i < len(ld.ranges) {
				p.read(ld, ld.ranges[i])
			}
		} else if next := ld.next.Load(); next != nil {
			p.head.CompareAndSwap(ld, next)
		} else if !p.idle(ld) {
			return
		}
	}
}

// idle returns once a load may have come after last, or with false when the pool closes.
func (p *readerPool) idle(last *expertLoad) bool {
	due := func() bool { return last.next.Load() != nil }
	if spinUntil(p.tuning.spin, due) {
		return true
	}
	p.parked.Add(1)
	defer p.parked.Add(-1)
	if due() { // submit may have looked before this reader was counted
		return true
	}
	_, open := <-p.wakeups
	return open
}

// close stops the readers, which must have nothing left to do.
func (p *readerPool) close() {
	close(p.wakeups)
	p.running.Wait()
}

// spinUntil polls for at most limit, and reports whether the condition came to hold.
func spinUntil(limit time.Duration, holds func() bool) bool {
	if holds() {
		return true
	}
	if limit == 0 {
		return false
	}
	for start := time.Now(); time.Since(start) < limit; {
		for range 64 {
			if holds() {
				return true
			}
		}
	}
	return false
}
