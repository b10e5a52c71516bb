package bench_test

import (
	"testing"
	"time"
)

// expertBytes is the size of one of Qwen3-30B-A3B's experts in Q4_K.
const expertBytes = 3 * 768 * 2048 / 256 * 144

// gigabytesPerSecond is in units of 10⁹ bytes.
func gigabytesPerSecond(bytes int, d time.Duration) float64 {
	return float64(bytes) / float64(d.Nanoseconds())
}

// linkRate measures copies of experts from pinned memory to the device, in GB/s, and returns the
// best of a few rounds. On the CPU they are copies within memory.
func linkRate(b *testing.B) (best float64) {
	const experts, rounds = 32, 5
	s := newStream(b)
	src, err := dev.AllocPinned(experts * expertBytes)
	check(b, err)
	dst, err := dev.Alloc(experts * expertBytes)
	check(b, err, s.Fill(src.Ptr, 1, experts*expertBytes), s.Sync())
	for range rounds {
		start := time.Now()
		for at := 0; at < experts*expertBytes; at += expertBytes {
			check(b, s.Copy(dst.Add(at), src.Ptr.Add(at), expertBytes))
		}
		check(b, s.Sync())
		best = max(best, gigabytesPerSecond(experts*expertBytes, time.Since(start)))
	}
	check(b, dev.Free(dst), dev.FreePinned(src))
	return best
}

// reportTraffic reports the rate at which a finished benchmark moved bytes to the device, and what
// share that is of the link's, measured now.
func reportTraffic(b *testing.B, bytes int) {
	rate := gigabytesPerSecond(bytes, b.Elapsed())
	b.ReportMetric(rate, "GB/s")
	b.ReportMetric(100*rate/linkRate(b), "%link")
}
