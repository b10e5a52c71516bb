//go:build gpu

package bench_test

import (
	"bytes"
	"fmt"
	"runtime"
	"testing"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/sluice/sluice/memory"
)

// pageable is experts of one part each, in ordinary Go memory.
type pageable []byte

func (p pageable) ReadPart(expert, _, offset int, dst []byte) error {
	copy(dst, p[expert*expertBytes+offset:])
	return nil
}

// BenchmarkUpload brings a few experts from ordinary memory to the GPU, and waits until they are
// there. The CPU has no such step.
func BenchmarkUpload(b *testing.B) {
	const experts = 128
	source := pageable(bytes.Repeat([]byte{1}, experts*expertBytes))
	for _, batch := range []int{1, 8} {
		b.Run(fmt.Sprintf("experts=%d/by=driver", batch), func(b *testing.B) {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			context, err := cu.Device(0).RetainPrimaryCtx()
			check(b, err, cu.SetCurrentContext(context))
			dst, err := dev.Alloc(batch * expertBytes)
			check(b, err)
			for first := 0; b.Loop(); first = (first + batch) % experts {
				for i := range batch {
					src := unsafe.Pointer(&source[(first+i)*expertBytes])
					check(b, cu.MemcpyHtoD(cu.DevicePtr(dst.Add(i*expertBytes)), src, expertBytes))
				}
				check(b, cu.Synchronize())
			}
			check(b, dev.Free(dst), cu.SetCurrentContext(cu.CUContext{}), cu.Device(0).ReleasePrimaryCtx())
			reportTraffic(b, b.N*batch*expertBytes)
		})
		b.Run(fmt.Sprintf("experts=%d/by=ring", batch), func(b *testing.B) {
			layers := []memory.Layer{{Experts: experts, Slot: memory.NewSlotLayout(expertBytes), Source: source}}
			// Going round the experts, LRU misses every time.
			arena, cache, err := memory.NewDeviceArena(dev, experts/4*expertBytes, layers, 8, memory.WithPolicy(memory.LRU))
			check(b, err)
			s, wanted := newStream(b), make([]int, batch)
			for first := 0; b.Loop(); first = (first + batch) % experts {
				for i := range wanted {
					wanted[i] = first + i
				}
				lease, err := cache.Acquire(b.Context(), memory.Request{Experts: wanted})
				check(b, err)
				check(b, lease.Await(b.Context(), s), lease.Release(s), s.Sync())
			}
			loaded := cache.Stats().BytesLoaded
			check(b, arena.Free())
			reportTraffic(b, loaded)
		})
	}
}
