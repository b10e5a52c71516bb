package host

import (
	"unsafe"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/sys/team"
)

// piece is the share of a copy or a fill that makes one task: some tens of microseconds.
const piece = 256 << 10

// cores is the [device.Host] of one stream.
type cores struct{ *team.Job }

func (cores) Bytes(p device.Ptr, n int) []byte {
	return unsafe.Slice((*byte)(unsafe.Add(nil, uintptr(p))), n)
}

// An op is one entry in a stream's queue.
type op struct {
	kind opKind

	name string // of a kernel
	run  func(device.Host)

	dst, src device.Ptr
	n        int
	value    byte

	after mark
}

type opKind uint8

const (
	opKernel opKind = iota
	opCopy
	opFill
	opWait
)

// execute runs o on the stream's goroutine. A lost device skips its work but still counts it as
// done, so that those who wait for it wake up and learn why.
func (s *stream) execute(o *op) {
	if s.dev.state.Err() != nil {
		return
	}
	defer func() {
		if r := recover(); r != nil {
			_ = s.dev.state.Poison(o.explain(team.PanicError(r))) // reported by whoever waits
		}
	}()
	switch o.kind {
	case opKernel:
		o.run(s.job)
	case opCopy:
		dst, src := s.job.Bytes(o.dst, o.n), s.job.Bytes(o.src, o.n)
		s.inPieces(o.n, func(from, to int) { copy(dst[from:to], src[from:to]) })
	case opFill:
		dst := s.job.Bytes(o.dst, o.n)
		s.inPieces(o.n, func(from, to int) { fill(dst[from:to], o.value) })
	case opWait:
		o.after.wait()
	}
}

func (o *op) explain(err error) error {
	switch o.kind {
	case opCopy:
		return errors.Wrapf(err, "copying %d bytes from %#x to %#x", o.n, o.src, o.dst)
	case opFill:
		return errors.Wrapf(err, "filling %d bytes at %#x", o.n, o.dst)
	default:
		return errors.Wrapf(err, "kernel %q", o.name)
	}
}

func (s *stream) inPieces(n int, f func(from, to int)) {
	s.job.Parallel((n+piece-1)/piece, func(task, _ int) { f(task*piece, min(n, (task+1)*piece)) })
}

func fill(b []byte, value byte) {
	if value == 0 {
		clear(b)
		return
	}
	b[0] = value
	for n := 1; n < len(b); n *= 2 {
		copy(b[n:], b[:n])
	}
}
