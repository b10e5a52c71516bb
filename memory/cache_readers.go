package memory

import (
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/sys/spin"
)

// readTuning says how reads are spread over threads.
type readTuning struct {
	readers int
	// spin is how long a thread polls before it parks. Waking one takes about as long as a read.
	spin time.Duration
	// Each copy pauses the link, so a range is large. It is read in pieces, which may be as small as
	// leastPiece, so that all threads work on a lone expert and its first range leaves early.
	rangeSize, leastPiece int
}

func tuneReads(info device.Info) readTuning {
	cores := runtime.GOMAXPROCS(0) // more readers than this would slow the thread that launches kernels
	t := readTuning{readers: min(max(cores*3/4, 4), 16), rangeSize: 1 << 20, leastPiece: 64 << 10}
	if cores >= 8 && info.Kind != device.CPU { // or else computing needs the cores
		t.spin = time.Millisecond
	}
	return t
}

// forDisk suits reads that wait for a disk, which needs depth and leaves the cores idle.
func (t readTuning) forDisk() readTuning {
	t.readers, t.spin, t.leastPiece = max(t.readers, 16), 0, t.rangeSize/4
	return t
}

// pieceSize returns the largest piece worth making when so many bytes are due. With several for
// each reader, they all end at about the same time.
func (t readTuning) pieceSize(due int) int {
	return max(due/(6*t.readers), t.leastPiece)
}

// A pieceReader fetches a piece. It may grow and use the buffer, which is its goroutine's own.
type pieceReader func(ld *expertLoad, p loadPiece, buffer *[]byte)

// A readerPool is the goroutines that work through loads, in order, a piece each at a time.
//
// Its queue is a list that readers follow without a lock. A dozen of them go for a new load in the
// same microsecond, and a mutex would put most back to sleep.
type readerPool struct {
	tuning readTuning
	read   pieceReader
	head   atomic.Pointer[expertLoad] // no load before it has pieces left
	tail   *expertLoad                // guarded by the cache's lock

	parked  atomic.Int32
	wakeups chan struct{} // closed to stop the readers
	running sync.WaitGroup
}

func newReaderPool(tuning readTuning, read pieceReader) *readerPool {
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
	for range min(len(ld.pieces), int(p.parked.Load())) {
		select {
		case p.wakeups <- struct{}{}:
		default: // every reader has one coming
		}
	}
}

func (p *readerPool) work() {
	debug.SetPanicOnFault(true) // a source may read a mapping whose file has shrunk
	var buffer []byte
	for {
		ld := p.head.Load()
		if i := int(ld.claimed.Load()); i < len(ld.pieces) {
			if i = int(ld.claimed.Add(1)) - 1; i < len(ld.pieces) {
				p.read(ld, ld.pieces[i], &buffer)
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
	if spin.Until(p.tuning.spin, due) {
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
