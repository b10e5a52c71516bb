package exec

import (
	"unsafe"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/memory"
)

// stagingBytes is the size of a run's staging memory, and so of the pieces in which values travel.
const stagingBytes = 2 << 20

// A desk is the memory that every run needs, and that is too slow to allocate for each.
type desk struct {
	staging  *memory.PinnedBuffer // all that passes between Go's heap and the device passes here
	staged   int                  // how much of it is in use, until the stream is next idle
	counters device.Ptr           // see kernel.Workspace
	launches []device.Kernel      // kept for their memory
	host     hostDesk
}

func (r *Run) takeDesk() {
	c := r.core
	c.mu.Lock()
	if n := len(c.idle); n > 0 {
		r.desk, c.idle = c.idle[n-1], c.idle[:n-1]
	}
	c.mu.Unlock()
	if r.desk == nil {
		r.newDesk()
	}
}

func (r *Run) newDesk() {
	c := r.core
	staging, err := memory.NewPinnedBuffer(c.dev, stagingBytes)
	if !r.ok(err) {
		return
	}
	counters := r.allocDedicated(kernel.CounterBytes)
	if r.Fill(counters.Ptr, 0, kernel.CounterBytes); r.err != nil {
		_, _ = staging.Close(), counters.Free() // the first error is the one to report
		return
	}
	r.desk = &desk{staging: staging, counters: counters.Ptr}
	c.staged.Add(stagingBytes)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.desks = append(c.desks, r.desk)
}

// returnDesk frees the desk for another run, once the stream is idle.
func (r *Run) returnDesk() {
	if r.desk == nil {
		return
	}
	r.staged = 0
	c := r.core
	c.mu.Lock()
	defer c.mu.Unlock()
	c.idle = append(c.idle, r.desk)
}

// stage returns n bytes of pinned memory, which are the caller's until the next sync. To make room
// it may sync itself.
func (r *Run) stage(n int) device.Pinned {
	if r.err == nil && r.staged+n > len(r.staging.Bytes()) {
		r.sync()
	}
	if r.err == nil && n > len(r.staging.Bytes()) {
		if larger, err := memory.NewPinnedBuffer(r.core.dev, n); r.ok(err) {
			r.core.staged.Add(int64(n - len(r.staging.Bytes())))
			r.Fail(r.staging.Close())
			r.staging = larger
		}
	}
	if r.err != nil {
		return device.Pinned{}
	}
	at := r.staged
	r.staged += aligned(n)
	return device.Pinned{Bytes: r.staging.Bytes()[at : at+n], Ptr: r.staging.DevicePtr().Add(at)}
}

func aligned(n int) int { return (n + device.Alignment - 1) &^ (device.Alignment - 1) }

// sync launches the list and waits for it.
func (r *Run) sync() {
	if r.send(); r.err == nil && r.ok(r.stream.Sync()) {
		r.staged = 0
	}
}

// Write fills the n bytes at dst, which nothing in the list may refer to, with what fill produces
// piece by piece.
func (r *Run) Write(dst device.Ptr, n int, fill func(offset int, piece []byte) error) {
	for at := 0; at < n && r.ok(r.ctx.Err()); at += stagingBytes {
		piece := r.stage(min(n-at, stagingBytes))
		if r.err == nil && r.ok(fill(at, piece.Bytes)) {
			r.Fail(r.stream.Copy(dst.Add(at), piece.Ptr, len(piece.Bytes)))
		}
	}
}

// Read waits for the work so far, and hands the n bytes at src to use piece by piece.
func (r *Run) Read(src device.Ptr, n int, use func(offset int, piece []byte) error) {
	for at := 0; at < n && r.ok(r.ctx.Err()); at += stagingBytes {
		piece := r.stage(min(n-at, stagingBytes))
		r.Copy(piece.Ptr, src.Add(at), len(piece.Bytes))
		if r.sync(); r.err == nil {
			r.Fail(use(at, piece.Bytes))
		}
	}
}

// Upload is Write from a slice.
func (r *Run) Upload(dst device.Ptr, src []byte) {
	r.Write(dst, len(src), func(at int, piece []byte) error {
		copy(piece, src[at:])
		return nil
	})
}

// Download is Read into a slice.
func (r *Run) Download(dst []byte, src device.Ptr) {
	r.Read(src, len(dst), func(at int, piece []byte) error {
		copy(dst[at:], piece)
		return nil
	})
}

// Copy copies n bytes on the device, after the work so far.
func (r *Run) Copy(dst, src device.Ptr, n int) {
	if r.send(); r.err == nil && n > 0 {
		r.Fail(r.stream.Copy(dst, src, n))
	}
}

// Fill sets n bytes on the device, after the work so far.
func (r *Run) Fill(dst device.Ptr, value byte, n int) {
	if r.send(); r.err == nil && n > 0 {
		r.Fail(r.stream.Fill(dst, value, n))
	}
}

// Bytes returns the memory of values.
func Bytes[T float32 | int32](values []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), 4*len(values))
}

// Values is the inverse of [Bytes].
func Values[T float32 | int32](b []byte) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/4)
}
