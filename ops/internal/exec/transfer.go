package exec

import (
	"unsafe"

	"github.com/sluice/sluice/device"
)

// All that passes between Go's heap and the device passes through a run's staging memory, in pieces of
// this size.
const stagingBytes = 2 << 20

// stage returns n bytes of pinned memory, which are the caller's until the next sync. To make room
// it may sync itself.
func (r *Run) stage(n int) device.Pinned {
	if r.err == nil && r.staged+n > len(r.staging.Bytes) {
		if r.sync(); r.err == nil {
			r.Fail(r.staging.fit(n))
		}
	}
	if r.err != nil {
		return device.Pinned{}
	}
	at := r.staged
	r.staged += aligned(n)
	return cut(r.staging.Pinned, at, n)
}

func aligned(n int) int { return (n + device.Alignment - 1) &^ (device.Alignment - 1) }

func (r *Run) sync() {
	if r.err == nil && r.ok(r.stream.Sync()) {
		r.staged = 0
	}
}

// Write fills the n bytes at dst with what fill produces piece by piece. It does not wait for
// operations that a [Queue] has yet to launch.
func (r *Run) Write(dst device.Ptr, n int, fill func(offset int, piece []byte) error) {
	for at := 0; at < n && r.ok(r.ctx.Err()); at += stagingBytes {
		if piece := r.stage(min(n-at, stagingBytes)); r.err == nil && r.ok(fill(at, piece.Bytes)) {
			r.Transfer(dst.Add(at), piece.Ptr, len(piece.Bytes))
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

// Transfer copies n bytes between two of the device's addresses, in the way of Write.
func (r *Run) Transfer(dst, src device.Ptr, n int) {
	if r.err == nil && n > 0 {
		r.Fail(r.stream.Copy(dst, src, n))
	}
}

// Bytes returns the memory of values, which hold no pointers.
func Bytes[T any](values []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*SizeOf[T]())
}

// Values is the inverse of [Bytes].
func Values[T any](b []byte) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/SizeOf[T]())
}

// SizeOf returns the bytes of a T.
func SizeOf[T any]() int { return int(unsafe.Sizeof(*new(T))) }
