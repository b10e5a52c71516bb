package ops

import (
	"context"
	"reflect"
	"sync"
	"unsafe"

	"github.com/pkg/errors"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/ops/internal/exec"
)

// An Engine is a runtime's heap as a tensor.Engine, and the engine of its device values.
//
// A tensor made with tensor.WithEngine(e) lies in pinned host memory, which both stock code and
// kernels can address, and keeps its place there until it is given to Free. Gorgonia never does
// that, and closing the runtime frees it regardless: do not touch such a tensor afterwards.
//
// An Engine is safe for concurrent use. Its methods return once their work is done.
type Engine struct {
	core *exec.Core

	mu     sync.Mutex
	blocks map[uintptr]*exec.Block // what has been handed out, by address
}

var (
	_ tensor.Engine       = (*Engine)(nil)
	_ tensor.NonStdEngine = (*Engine)(nil)
)

// A region is memory as a tensor.Memory. Its address is the host's, unless it is on the device.
type region struct {
	address, size uintptr
	onDevice      bool
	block         *exec.Block
}

func (r region) Uintptr() uintptr { return r.address }
func (r region) MemSize() uintptr { return r.size }

// AllocAccessible reports that the host can read what Alloc returns.
func (e *Engine) AllocAccessible() bool { return true }

// NonStdAlloc tells package tensor that the engine's memory is not Go's.
func (e *Engine) NonStdAlloc() {}

// WorksWith reports whether the engine's kernels can compute on tensors of the given order.
func (e *Engine) WorksWith(order tensor.DataOrder) bool {
	return order.IsContiguous() && order.IsRowMajor()
}

// Alloc returns size zeroed bytes of pinned host memory.
func (e *Engine) Alloc(size int64) (tensor.Memory, error) { return e.alloc(size, true) }

// AllocDevice returns size zeroed bytes on the device, for the caller's own kernels and for Memcpy.
// The address is a device's, which the host must not touch.
func (e *Engine) AllocDevice(size int64) (tensor.Memory, error) { return e.alloc(size, false) }

func (e *Engine) alloc(size int64, pinned bool) (tensor.Memory, error) {
	if size < 0 {
		return nil, errors.Errorf("cannot allocate %d bytes", size)
	}
	var block exec.Block
	err := e.do(func(q *exec.Queue) {
		if block = exec.NewBlock(q.Run, max(int(size), 1), pinned); pinned {
			clear(block.Bytes)
		} else {
			q.Fill(block.Ptr, 0, int(size))
		}
	})
	if err != nil {
		_ = block.Free() // the first error is the one to report
		return nil, err
	}
	mem := region{address: uintptr(block.Ptr), size: uintptr(size), onDevice: !pinned, block: &block}
	if pinned {
		mem.address = uintptr(unsafe.Pointer(unsafe.SliceData(block.Bytes)))
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.blocks[mem.address] = &block
	return mem, nil
}

// Free releases memory from Alloc or AllocDevice, or a tensor made with the engine. It ignores size.
func (e *Engine) Free(mem tensor.Memory, _ int64) error {
	if t, ok := mem.(*tensor.Dense); ok && elements(t.Shape()) == 0 {
		return nil // it cannot say where it is; its byte goes when the runtime closes
	}
	e.mu.Lock()
	block, ok := e.lookUp(mem)
	if ok {
		delete(e.blocks, mem.Uintptr())
	}
	e.mu.Unlock()
	if !ok {
		return errors.Errorf("the memory at %#x is not this engine's, or was freed before", mem.Uintptr())
	}
	return e.do(func(q *exec.Queue) { q.Fail(block.Free()) })
}

// Accessible returns mem if the host can read it, and otherwise a copy in Go's memory.
func (e *Engine) Accessible(mem tensor.Memory) (tensor.Memory, error) {
	if !isOnDevice(mem) {
		return mem, nil
	}
	host := tensor.New(tensor.Of(tensor.Byte), tensor.WithShape(int(mem.MemSize())))
	return host, e.Memcpy(host, mem)
}

// Memcpy copies all of src to the start of dst. Each may be Go's memory, pinned, or on the device.
func (e *Engine) Memcpy(dst, src tensor.Memory) error {
	n := int(src.MemSize())
	if int(dst.MemSize()) < n {
		return errors.Errorf("cannot copy %d bytes into %d", n, dst.MemSize())
	}
	return e.do(func(q *exec.Queue) {
		switch {
		case n == 0:
		case isOnDevice(dst) && isOnDevice(src):
			if to, from := e.devicePtr(q, dst), e.devicePtr(q, src); to != from {
				q.Copy(to, from, n)
			}
		case isOnDevice(dst):
			q.Upload(e.devicePtr(q, dst), e.hostBytes(q, src))
		case isOnDevice(src):
			if to := e.hostBytes(q, dst); q.Err() == nil {
				q.Download(to[:n], e.devicePtr(q, src))
			}
		default:
			copy(e.hostBytes(q, dst), e.hostBytes(q, src))
		}
	})
}

// Memset fills mem with copies of val, which is a number or a bool. If mem is a tensor, val must
// have its type.
func (e *Engine) Memset(mem tensor.Memory, val any) error {
	v := reflect.ValueOf(val)
	if v.Kind() < reflect.Bool || v.Kind() > reflect.Complex128 {
		return errors.Errorf("cannot fill memory with a %T", val)
	}
	if t, ok := mem.(*tensor.Dense); ok {
		return e.do(func(q *exec.Queue) { q.Fail(t.Memset(val)) })
	}
	boxed := reflect.New(v.Type())
	boxed.Elem().Set(v)
	pattern := unsafe.Slice((*byte)(boxed.UnsafePointer()), v.Type().Size())
	if int(mem.MemSize())%len(pattern) != 0 {
		return errors.Errorf("%d bytes are no whole number of %T", mem.MemSize(), val)
	}
	fill := func(piece []byte) {
		for n := copy(piece, pattern); n < len(piece); n *= 2 {
			copy(piece[n:], piece[:n])
		}
	}
	return e.do(func(q *exec.Queue) {
		if isOnDevice(mem) {
			q.Write(e.devicePtr(q, mem), int(mem.MemSize()), func(_ int, piece []byte) error {
				fill(piece)
				return nil
			})
		} else {
			fill(e.hostBytes(q, mem))
		}
	})
}

// Memclr zeroes mem. Package tensor gives it no way to report failure; Memset has one.
func (e *Engine) Memclr(mem tensor.Memory) {
	if t, ok := mem.(*tensor.Dense); ok {
		_ = e.Memset(t, reflect.Zero(t.Dtype().Type).Interface())
		return
	}
	_ = e.Memset(mem, byte(0))
}

func (e *Engine) do(f func(*exec.Queue)) error { return e.core.Do(context.Background(), f) }

// devicePtr returns the address of memory that isOnDevice, if that is still allocated.
func (e *Engine) devicePtr(q *exec.Queue, mem tensor.Memory) device.Ptr {
	if _, ok := mem.(*deviceTensor); ok { // only this package sees one while it is live
		q.Fail(ErrStale)
		return 0
	}
	return e.ownBlock(q, mem).Ptr
}

// ownBlock returns the block that a region stands for. It fails the run if that has been freed.
func (e *Engine) ownBlock(q *exec.Queue, mem tensor.Memory) exec.Block {
	if block, ok := e.block(mem); ok {
		return *block
	}
	q.Fail(errors.Errorf("the memory at %#x is not this engine's, or was freed", mem.Uintptr()))
	return exec.Block{}
}

func (e *Engine) block(mem tensor.Memory) (*exec.Block, bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.lookUp(mem)
}

// lookUp needs mu. A region that has been freed is not found, even if another has its address by now.
func (e *Engine) lookUp(mem tensor.Memory) (*exec.Block, bool) {
	block, ok := e.blocks[mem.Uintptr()]
	if r, isRegion := mem.(region); isRegion && r.block != block {
		return nil, false
	}
	return block, ok
}

func isOnDevice(mem tensor.Memory) bool {
	r, _ := mem.(region)
	_, isValue := mem.(*deviceTensor)
	return r.onDevice || isValue
}

// hostBytes returns the bytes of memory that the host can touch, or none if the run has failed.
// A tensor.Memory gives its address only as an integer, which the race detector's pointer check
// refuses if it lies in Go's heap. That heap does not move, and the caller holds mem.
//
//go:nocheckptr
func (e *Engine) hostBytes(q *exec.Queue, mem tensor.Memory) []byte {
	if _, ok := mem.(region); ok {
		e.ownBlock(q, mem)
	}
	if mem.MemSize() == 0 || q.Err() != nil {
		return nil
	}
	return unsafe.Slice((*byte)(unsafe.Add(nil, mem.Uintptr())), mem.MemSize())
}
