package render

import (
	"os"
	"runtime/metrics"
	"time"

	"github.com/sluice/sluice/internal/sys/sysmem"
)

// Limits on the rendering of a small request, for which a published template takes milliseconds.
const (
	maxTime        = 3 * time.Second
	maxMemoryBytes = 256 << 20
	maxStackBytes  = 8 << 20
	maxTextBytes   = 1 << 20
)

// Exit codes of a worker that went past a limit.
const (
	exitTime = 64 + iota
	exitMemory
)

// limits are those that grow with a request's variables.
type limits struct {
	time                   time.Duration
	memoryBytes, textBytes int
}

func limitsFor(r *Request) limits {
	size := r.Variables.Size()
	return limits{
		time:        maxTime + time.Duration(size>>21)*time.Second,
		memoryBytes: maxMemoryBytes + 16*size,
		textBytes:   maxTextBytes + 8*size,
	}
}

// enforce ends the process if it goes past a limit before lift returns.
//
// Watching is not enough for memory: the collector can hold up the watcher for as long as it takes
// to fill one large string. So the system is asked to refuse that string, and lift has a last look.
func (l limits) enforce() (lift func()) {
	const period = 2 * time.Millisecond
	release, done := sysmem.Confine(l.memoryBytes), make(chan struct{})
	go func() {
		ticks, deadline := time.Tick(period), time.After(l.time)
		for {
			select {
			case <-done:
				return
			case <-deadline:
				os.Exit(exitTime)
			case <-ticks:
				l.checkMemory()
			}
		}
	}()
	return func() {
		close(done)
		l.checkMemory()
		release()
	}
}

func (l limits) checkMemory() {
	memory := []metrics.Sample{{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"}}
	if metrics.Read(memory); memory[0].Value.Uint64()-memory[1].Value.Uint64() > uint64(l.memoryBytes) {
		os.Exit(exitMemory)
	}
}
