package bench_test

import (
	"io"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/sys/disk"
	"github.com/sluice/sluice/internal/sys/mmap"
	"github.com/sluice/sluice/ops"
)

// BenchmarkDecodeFromDisk reads every miss with O_DIRECT. Beside the rate while a read is due, which
// is while the run waits for one, it reports the disk's own.
func BenchmarkDecodeFromDisk(b *testing.B) {
	path, err := replayModel()
	check(b, err)
	buffered, err := os.Open(path)
	check(b, err)
	defer buffered.Close()
	f, err := disk.OpenDirect(buffered)
	if err != nil {
		b.Skipf("this file system refuses direct reads, so choose another with -dir: %v", err)
	}
	defer f.Close()

	t := decode(b, llm.Options{}, nil, ops.ExpertShare(0.25), ops.HostMemory(0), ops.DirectIO())
	t.report(b)
	due, raw := gigabytesPerSecond(t.bytes, t.stalled), diskRate(b, f)
	b.ReportMetric(due, "due-GB/s")
	b.ReportMetric(raw, "disk-GB/s")
	b.ReportMetric(100*due/raw, "%disk")
}

// diskRate reads through f for two seconds, a mebibyte at a time on each of 16 threads, and returns
// the rate in GB/s.
func diskRate(b *testing.B, f *os.File) float64 {
	const threads, block = 16, 1 << 20
	info, err := f.Stat()
	check(b, err)
	buffers, err := mmap.Anonymous(threads * block)
	check(b, err)
	clear(buffers) // so that no page fault is timed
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
	check(b, mmap.Unmap(buffers))
	return rate
}
