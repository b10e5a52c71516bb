package bench_test

import (
	"fmt"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/memory"
	"github.com/sluice/sluice/streams"
)

// BenchmarkAllocate takes device memory and gives it back. Only the driver's way also needs the work
// on that memory to have finished first, which is not counted against it here.
func BenchmarkAllocate(b *testing.B) {
	for _, size := range []int{64 << 10, 4 << 20} {
		run := func(from string, f func(b *testing.B)) {
			b.Run(fmt.Sprintf("size=%dKiB/from=%s", size>>10, from), f)
		}
		run("driver", func(b *testing.B) {
			for b.Loop() {
				p, err := dev.Alloc(size)
				check(b, err, dev.Free(p))
			}
		})
		run("workspace", func(b *testing.B) {
			pool := memory.NewWorkspacePool(newStream(b))
			for b.Loop() {
				w, err := pool.Get(size)
				check(b, err)
				pool.Put(w)
			}
			check(b, pool.Close())
		})
		run("heap", func(b *testing.B) {
			heap, s := memory.NewHeap(dev, memory.HeapConfig{}), newStream(b)
			for b.Loop() {
				h, err := heap.Alloc(s, size)
				check(b, err)
				_, err = heap.Use(h, s)
				check(b, err)
				heap.Done(h)
				check(b, heap.Free(h))
			}
			check(b, heap.Close())
		})
	}
}

// BenchmarkStream gets a stream, waits for a little work on it, and lets it go.
func BenchmarkStream(b *testing.B) {
	p, err := dev.Alloc(device.Alignment)
	check(b, err)
	defer func() { check(b, dev.Free(p)) }()
	b.Run("from=driver", func(b *testing.B) {
		for b.Loop() {
			s, err := dev.NewStream(device.Normal)
			check(b, err)
			check(b, s.Fill(p, 0, device.Alignment), s.Close())
		}
	})
	b.Run("from=pool", func(b *testing.B) {
		pool, err := streams.WithSize(dev, 4)
		check(b, err)
		for b.Loop() {
			s, err := pool.Acquire(streams.Hints{})
			check(b, err)
			check(b, s.Fill(p, 0, device.Alignment), s.Sync())
			pool.Release(s)
		}
		check(b, pool.Close())
	})
}
