//go:build gpu

package cuda_test

import (
	"cmp"
	"slices"
	"testing"

	"github.com/sluice/sluice/device"
)

// BenchmarkCall times the host's side of each call. The stream drains, off the clock, before its
// queue can fill and make the caller wait for the GPU.
func BenchmarkCall(b *testing.B) {
	dev, s := openStream(b)
	other, e, elsewhere := must(dev.NewStream(device.Normal)), must(dev.NewEvent()), must(dev.NewEvent())
	defer func() { check(b, other.Close(), e.Close(), elsewhere.Close()) }()
	p, mem := must(dev.Alloc(4096)), must(dev.AllocPinned(4096))
	k := increment(dev, p)
	plain := slices.Repeat([]device.Kernel{k}, 8)
	k.Overlap = true
	overlapped := slices.Repeat([]device.Kernel{k}, 8)
	check(b, other.Launch(k), other.Record(elsewhere))

	for _, c := range []struct {
		name string
		call func() error
	}{
		{"Launch8", func() error { return s.Launch(plain...) }},
		{"Launch8Overlap", func() error { return s.Launch(overlapped...) }},
		{"Launch1Sync", func() error { return cmp.Or(s.Launch(plain[:1]...), s.Sync()) }},
		{"Launch8Sync", func() error { return cmp.Or(s.Launch(plain...), s.Sync()) }},
		{"Launch8OverlapSync", func() error { return cmp.Or(s.Launch(overlapped...), s.Sync()) }},
		{"Copy4KiB", func() error { return s.Copy(p, mem.Ptr, 4096) }},
		{"Record", func() error { return s.Record(e) }},
		{"Wait", func() error { return s.Wait(elsewhere) }},
		{"Done", func() error { return errorOf(elsewhere.Done()) }},
		{"RecordWait", func() error { return cmp.Or(other.Record(elsewhere), s.Wait(elsewhere)) }},
	} {
		b.Run(c.name, func(b *testing.B) {
			for i := range b.N {
				if err := c.call(); err != nil {
					b.Fatal(err)
				}
				if i%64 == 63 {
					b.StopTimer()
					check(b, s.Sync())
					b.StartTimer()
				}
			}
		})
	}
}
