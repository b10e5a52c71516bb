package devicetest

import (
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/sys/mmap"
)

// A rig is a device under test. What it makes is released when the test ends.
type rig struct {
	*testing.T
	dev     device.Device
	streams []device.Stream
}

func newRig(t *testing.T, dev device.Device) *rig {
	r := &rig{T: t, dev: dev}
	t.Cleanup(func() { r.ok(dev.Close()) })
	return r
}

func (r *rig) ok(errs ...error) {
	r.Helper()
	for _, err := range errs {
		check(r, err)
	}
}

// fails requires errors that all match want, or any errors if want is nil.
func (r *rig) fails(want error, errs ...error) {
	r.Helper()
	for i, err := range errs {
		if err == nil || want != nil && !errors.Is(err, want) {
			r.Errorf("call %d returned %v, and should have failed (with %v)", i, err, want)
		}
	}
}

func errorOf[T any](_ T, err error) error { return err }

// atEnd releases something once no stream can be using it.
func (r *rig) atEnd(release func() error) {
	r.Cleanup(func() {
		for _, s := range r.streams {
			_ = s.Sync() // it may be closed or poisoned by design
		}
		r.ok(release())
	})
}

func (r *rig) stream() device.Stream {
	r.Helper()
	s, err := r.dev.NewStream(device.Normal)
	r.ok(err)
	r.streams = append(r.streams, s)
	r.Cleanup(func() {
		if err := s.Close(); !errors.Is(err, device.ErrContextPoisoned) {
			r.ok(err)
		}
	})
	return s
}

func (r *rig) event() device.Event {
	r.Helper()
	e, err := r.dev.NewEvent()
	r.ok(err)
	r.atEnd(e.Close)
	return e
}

func (r *rig) alloc(n int) device.Ptr {
	r.Helper()
	p, err := r.dev.Alloc(n)
	r.ok(err)
	r.atEnd(func() error { return r.dev.Free(p) })
	return p
}

// pinned returns zeroed memory.
func (r *rig) pinned(n int) device.Pinned {
	r.Helper()
	mem, err := r.dev.AllocPinned(n)
	r.ok(err)
	r.atEnd(func() error { return r.dev.FreePinned(mem) })
	clear(mem.Bytes)
	return mem
}

// mapping returns a read-only mapping of a file that holds data.
func (r *rig) mapping(data []byte) []byte {
	r.Helper()
	name := filepath.Join(r.TempDir(), "mapped")
	r.ok(os.WriteFile(name, data, 0o600))
	f, err := os.Open(name)
	r.ok(err)
	defer f.Close()
	mapping, err := mmap.ReadOnly(f, 0, len(data))
	r.ok(err)
	r.atEnd(func() error { return mmap.Unmap(mapping) })
	return mapping
}

// A cell is one word of pinned memory.
type cell struct{ device.Pinned }

func (r *rig) cell() cell { return cell{r.pinned(4)} }

func (c cell) get() uint32  { return atomic.LoadUint32(&words(c.Bytes)[0]) }
func (c cell) set(v uint32) { atomic.StoreUint32(&words(c.Bytes)[0], v) }

// step is the kernel c = 3c + add.
func (c cell) step(add uint32) device.Kernel {
	return probe{Dst: c.Ptr, Src: c.Ptr, N: 1, Add: add}.kernel()
}

// stepAfter is the same, held until gate is set.
func (c cell) stepAfter(gate cell, add uint32) device.Kernel {
	return probe{Dst: c.Ptr, Src: c.Ptr, Gate: gate.Ptr, N: 1, Add: add}.kernel()
}

func (r *rig) expect(c cell, want uint32) {
	r.Helper()
	if got := c.get(); got != want {
		r.Errorf("the word is %d, want %d", got, want)
	}
}

func (r *rig) done(e device.Event) bool {
	r.Helper()
	done, err := e.Done()
	r.ok(err)
	return done
}

func (r *rig) eventually(what string, holds func() bool) {
	r.Helper()
	for start := time.Now(); !holds(); time.Sleep(100 * time.Microsecond) {
		if time.Since(start) > gateLimit/2 {
			r.Fatalf("gave up waiting until %s", what)
		}
	}
}

func pattern(n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(i + i>>8 + i>>16)
	}
	return b
}
