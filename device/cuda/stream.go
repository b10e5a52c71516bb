//go:build gpu

package cuda

// #include "driver.h"
import "C"

import (
	stderrors "errors"
	"slices"
	"sync"
	"unsafe"

	"github.com/pkg/errors"
	"gorgonia.org/cu"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/internal/contract"
)

type stream struct {
	gpu      *gpu
	priority device.Priority
	destroy  func() error // nil for a stream that stays the caller's
	launcher launcher

	life   sync.RWMutex // read-locked while the driver has the handle
	handle C.handle     // zero once closed
}

func (g *gpu) NewStream(priority device.Priority) (device.Stream, error) {
	if err := contract.Priority(priority); err != nil {
		return nil, err
	}
	level := 0
	if priority == device.High {
		level = g.highPriority
	}
	var s cu.Stream
	if err := g.do(func() (err error) { s, err = cu.MakeStreamWithPriority(level, cu.NonBlocking); return err }); err != nil {
		return nil, errors.Wrap(err, "creating a stream")
	}
	return g.wrap(s, priority, s.Destroy), nil
}

// AdoptStream returns s as a stream of dev, which is what [Open] or [Adopt] returned for the
// context that s belongs to. Closing the result waits for its work and leaves s alive.
func AdoptStream(dev device.Device, s cu.Stream) (device.Stream, error) {
	g, ok := dev.(*gpu)
	if !ok {
		return nil, errors.Errorf("cannot adopt a CUDA stream into a %T: the device must come from Open or Adopt", dev)
	}
	if s == cu.NoStream {
		return nil, errors.New("cannot adopt the default stream, which is also what a destroyed stream becomes")
	}
	var context C.CUcontext
	var level C.int
	err := g.do(func() error {
		raw := C.CUstream(unsafe.Pointer(s.C()))
		if err := status(C.cuStreamGetCtx(raw, &context)); err != nil { //nolint:gocritic // it sees the code that cgo generates
			return err
		}
		if C.handle(uintptr(unsafe.Pointer(context))) != g.handle {
			return errors.Errorf("it belongs to context %p, and the device to %v", context, g.context)
		}
		return status(C.cuStreamGetPriority(raw, &level))
	})
	if err != nil {
		return nil, errors.Wrap(err, "adopting a stream")
	}
	if level < 0 {
		return g.wrap(s, device.High, nil), nil
	}
	return g.wrap(s, device.Normal, nil), nil
}

func (g *gpu) wrap(s cu.Stream, priority device.Priority, destroy func() error) *stream {
	return &stream{
		gpu: g, priority: priority, destroy: destroy,
		launcher: launcher{functions: make(map[entry]function)},
		handle:   C.handle(uintptr(unsafe.Pointer(s.C()))),
	}
}

func (s *stream) Device() device.Device     { return s.gpu }
func (s *stream) Priority() device.Priority { return s.priority }

// usable needs life.
func (s *stream) usable() error {
	if s.handle == 0 {
		return contract.ErrStreamClosed
	}
	return s.gpu.state.Err()
}

// call makes one driver call on an open stream.
func (s *stream) call(f func() C.CUresult) error {
	s.life.RLock()
	defer s.life.RUnlock()
	if err := s.usable(); err != nil {
		return err
	}
	return s.gpu.check(f())
}

func (s *stream) Copy(dst, src device.Ptr, n int) error {
	if err := contract.Copy(dst, src, n); err != nil {
		return err
	}
	if t := (device.Transfer{Dst: dst, Src: src, Bytes: n}); s.gpu.mapped.needsKernel(t) {
		return s.Launch(copyKernel(t))
	}
	err := s.call(func() C.CUresult {
		if n == 0 {
			return C.CUDA_SUCCESS
		}
		return C.sluice_copy(s.gpu.handle, s.handle, C.CUdeviceptr(dst), C.CUdeviceptr(src), C.size_t(n))
	})
	if err != nil {
		return errors.Wrapf(err, "copying %d bytes from %#x to %#x", n, src, dst)
	}
	return nil
}

// CopyBatch spares the link a pause of some 3 µs after each copy, if the driver is new enough.
func (s *stream) CopyBatch(batch []device.Transfer) error {
	var small []device.Kernel
	for _, t := range batch {
		if err := contract.Copy(t.Dst, t.Src, t.Bytes); err != nil {
			return err
		}
		if s.gpu.mapped.needsKernel(t) {
			small = append(small, copyKernel(t))
		}
	}
	if len(small) > 0 {
		if err := s.Launch(small...); err != nil {
			return err
		}
		batch = slices.DeleteFunc(slices.Clone(batch), s.gpu.mapped.needsKernel)
	}
	list := (*C.transfer)(unsafe.Pointer(unsafe.SliceData(batch)))
	err := s.call(func() C.CUresult {
		return C.sluice_copy_batch(s.gpu.handle, s.handle, s.gpu.batch, list, C.size_t(len(batch)))
	})
	if err != nil {
		return errors.Wrapf(err, "copying a batch of %d ranges", len(batch))
	}
	return nil
}

func (s *stream) Fill(dst device.Ptr, value byte, n int) error {
	if err := contract.Fill(dst, n); err != nil {
		return err
	}
	err := s.call(func() C.CUresult {
		if n == 0 {
			return C.CUDA_SUCCESS
		}
		return C.sluice_fill(s.gpu.handle, s.handle, C.CUdeviceptr(dst), C.uchar(value), C.size_t(n))
	})
	if err != nil {
		return errors.Wrapf(err, "filling %d bytes at %#x", n, dst)
	}
	return nil
}

func (s *stream) Record(e device.Event) error {
	return s.withEvent(e, func(event C.handle) C.CUresult { return C.sluice_record(s.gpu.handle, s.handle, event) })
}

func (s *stream) Wait(e device.Event) error {
	return s.withEvent(e, func(event C.handle) C.CUresult { return C.sluice_wait(s.gpu.handle, s.handle, event) })
}

func (s *stream) withEvent(e device.Event, f func(event C.handle) C.CUresult) error {
	ev, ok := e.(*event)
	if !ok || ev.gpu != s.gpu {
		return contract.ErrForeignEvent
	}
	ev.life.RLock()
	defer ev.life.RUnlock()
	if ev.handle == 0 {
		return contract.ErrEventClosed
	}
	return s.call(func() C.CUresult { return f(ev.handle) })
}

func (s *stream) Sync() error {
	return s.call(func() C.CUresult { return C.sluice_stream_sync(s.gpu.handle, s.handle) })
}

func (s *stream) Close() error {
	s.life.Lock()
	defer s.life.Unlock()
	handle := s.handle
	s.handle = 0
	if handle == 0 || errors.Is(s.gpu.state.Err(), device.ErrClosed) { // the context may be gone
		return nil
	}
	err := s.gpu.check(C.sluice_stream_sync(s.gpu.handle, handle))
	if s.destroy != nil {
		err = stderrors.Join(err, s.gpu.undo(s.destroy))
	}
	return err
}
