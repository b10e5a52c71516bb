package bench_test

import (
	"io"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/ops"
)

// BenchmarkDecodeFromDisk reads every miss with O_DIRECT. Beside the rate while a read is due, which
// is while the run waits for one, it reports the disk's own.
func BenchmarkDecodeFromDisk(b *testing.B) {
	path, err := replayModel()
	check(b, err)
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECT, 0)
	if errors.Is(err, unix.EINVAL) {
		b.Skip("this file system refuses O_DIRECT: choose another with -dir")
	}
	check(b, err)
	defer f.Close()

	t := decode(b, nil, ops.ExpertShare(0.25), ops.HostMemory(0), ops.DirectIO())
	t.report(b)
	due, disk := gigabytesPerSecond(t.bytes, t.stalled), diskRate(b, f)
	b.ReportMetric(due, "due-GB/s")
	b.ReportMetric(disk, "disk-GB/s")
	b.ReportMetric(100*due/disk, "%disk")
}

// diskRate reads through f for two seconds, a mebibyte at a time on each of 16 threads, and returns
// the rate in GB/s.
func diskRate(b *testing.B, f *os.File) float64 {
	const threads, block = 16, 1 << 20
	info, err := f.Stat()
	check(b, err)
	buffers, err := unix.Mmap(-1, 0, threads*block, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_POPULATE)
	check(b, err)
	var (
		next, total atomic.Int64
		readers     sync.WaitGroup
	)
	blocks, start := (info.Size()+block-1)/block, time.Now()
	for i := range threads {
		readers.Go(func() {
			for time.Since(start) < 2*time.Second {
				n, err := f.ReadAt(buffers[i*block:][:block], next.Add(1)%blocks*block)
				if total.Add(int64(n)); err != nil && !errors.Is(err, io.EOF) {
					b.Error(err)
					return
				}
			}
		})
	}
	readers.Wait()
	rate := gigabytesPerSecond(int(total.Load()), time.Since(start))
	check(b, unix.Munmap(buffers))
	return rate
}
