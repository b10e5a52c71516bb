package memory

import (
	"cmp"
	"flag"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/cuda"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
)

var (
	benchDir     = flag.String("cache.dir", "", "where the cache's benchmarks write their file (default: the temporary directory)")
	benchExperts = flag.Int("cache.experts", 64, "how many experts of 2.65 MB that file has")
)

const benchPart = 884736 // a 768×2048 matrix in Q4_K

// benchFile is one layer of experts with three parts each, a third of the file apart.
type benchFile struct {
	*os.File
	experts int
}

func newBenchFile(b *testing.B) benchFile {
	f, err := os.CreateTemp(*benchDir, "experts")
	succeed(b, err)
	b.Cleanup(func() { succeed(b, cmp.Or(f.Close(), os.Remove(f.Name()))) })
	part := make([]byte, benchPart+32)
	_, _ = rand.NewChaCha8([32]byte{}).Read(part)
	for range 3 * *benchExperts {
		_, err := f.Write(part)
		succeed(b, err)
	}
	succeed(b, f.Sync())
	return benchFile{f, *benchExperts}
}

func (f benchFile) extent(expert, part int) (*os.File, int64) {
	return f.File, int64(32 + (part*f.experts+expert)*benchPart)
}

func (f benchFile) ReadPart(expert, part, offset int, dst []byte) error {
	_, at := f.extent(expert, part)
	_, err := f.ReadAt(dst, at+int64(offset))
	return err
}

func (f benchFile) layers(withExtents bool) []Layer {
	l := Layer{Experts: f.experts, Slot: NewSlotLayout(benchPart, benchPart, benchPart), Source: f}
	if withExtents {
		l.Extent = f.extent
	}
	return []Layer{l}
}

// linkDevice returns a GPU if there is one, and else the CPU posing as one.
func linkDevice(b *testing.B) (device.Device, device.Stream) {
	dev, err := cuda.Open(0)
	if errors.Is(err, cuda.ErrUnavailable) {
		dev, err = devicetest.Discrete(host.New()), nil
	}
	succeed(b, err)
	s, err := dev.NewStream(device.Normal)
	succeed(b, err)
	b.Cleanup(func() { succeed(b, cmp.Or(s.Close(), dev.Close())) })
	return dev, s
}

// BenchmarkMiss measures each tier twice: a lone miss from request to landing, as in decoding, and
// a sweep over a layer, as in a prompt. The link and the disk are what they are up against.
func BenchmarkMiss(b *testing.B) {
	f := newBenchFile(b)
	dev, s := linkDevice(b)
	b.Run("link", func(b *testing.B) { benchLink(b, dev, s) })
	b.Run("pinned-file", func(b *testing.B) { benchTier(b, s, f.layers(true), WithHostTier(1<<40)) })
	b.Run("second-cache", func(b *testing.B) { benchTier(b, s, f.layers(false), WithHostTier(1<<40)) })
	b.Run("ring", func(b *testing.B) { benchTier(b, s, f.layers(true)) })
	b.Run("disk", func(b *testing.B) { benchDisk(b, f) })
	b.Run("direct", func(b *testing.B) { benchTier(b, s, f.layers(true), WithDirectIO()) })
}

func benchTier(b *testing.B, s device.Stream, layers []Layer, opts ...ArenaOption) {
	experts, size := layers[0].Experts, layers[0].Slot.Size()
	logger, logged := logLines()
	// LRU misses every time on a cycle.
	arena, cache, err := NewDeviceArena(s.Device(), experts/2*size, layers, 8, append(opts, WithPolicy(LRU), logger)...)
	succeed(b, err)
	defer func() { succeed(b, arena.Free()) }()
	run := func(b *testing.B, r Request) {
		for ; len(r.Experts) > 0; r.Wave++ {
			lease, err := cache.Acquire(b.Context(), r)
			if err != nil {
				b.Fatal(err)
			}
			for _, p := range slices.Concat(lease.Hits(), lease.Misses()) {
				r.Experts = slices.DeleteFunc(r.Experts, func(e int) bool { return e == p.Expert })
			}
			if err := cmp.Or(lease.Await(b.Context(), s), lease.Release(s)); err != nil {
				b.Fatal(err)
			}
		}
		if err := s.Sync(); err != nil {
			b.Fatal(err)
		}
	}
	measure := func(name string, request func(i int) Request) {
		b.Run(name, func(b *testing.B) {
			before := cache.Stats().BytesLoaded
			for i := 0; b.Loop(); i++ {
				run(b, request(i))
			}
			reportRate(b, cache.Stats().BytesLoaded-before)
		})
	}
	if run(b, Request{Experts: firstExperts(experts)}); logged() > 0 {
		b.Skip("this tier was refused")
	}
	measure("lone", func(i int) Request { return Request{Experts: []int{i % experts}} })
	measure("sweep", func(int) Request { return Request{Experts: firstExperts(experts), Bulk: true} })
}

func reportRate(b *testing.B, bytes int) {
	b.ReportMetric(float64(bytes)/float64(b.Elapsed().Nanoseconds()), "GB/s")
}

func benchLink(b *testing.B, dev device.Device, s device.Stream) {
	const size = 3 * benchPart
	src, err := dev.AllocPinned(16 * size)
	succeed(b, err)
	dst, err := dev.Alloc(size)
	succeed(b, err)
	defer func() { succeed(b, cmp.Or(dev.FreePinned(src), dev.Free(dst))) }()
	for _, depth := range []int{1, 16} {
		b.Run(map[int]string{1: "lone", 16: "sweep"}[depth], func(b *testing.B) {
			for b.Loop() {
				for i := range depth {
					err = cmp.Or(err, s.Copy(dst, src.Ptr.Add(i*size), size))
				}
				err = cmp.Or(err, s.Sync())
			}
			succeed(b, err)
			reportRate(b, b.N*depth*size)
		})
	}
}

// benchDisk reads the file with O_DIRECT, a megabyte at a time on each of 16 threads.
func benchDisk(b *testing.B, f benchFile) {
	const threads, block = 16, 1 << 20
	direct, err := openDirect(f.File)
	if err != nil {
		b.Skip(err)
	}
	defer direct.Close()
	blocks, buffers := 3*benchPart*f.experts/block, new(directFiles)
	for b.Loop() {
		var readers sync.WaitGroup
		for first := range threads {
			readers.Go(func() {
				buffer := buffers.buffer(block)
				defer buffers.buffers.Put(buffer)
				for i := first; i < blocks; i += threads {
					if _, err := direct.ReadAt((*buffer)[:block], int64(i*block)); err != nil {
						b.Error(err)
					}
				}
			})
		}
		readers.Wait()
	}
	reportRate(b, b.N*blocks*block)
}

// BenchmarkFill measures loading: pinning a file, and filling an arena with a quarter of it.
func BenchmarkFill(b *testing.B) {
	f := newBenchFile(b)
	dev, _ := linkDevice(b)
	for name, hostBytes := range map[string]int{"pinned-file": 1 << 40, "ring": 0} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				arena, cache, err := NewDeviceArena(dev, f.experts/4*3*benchPart, f.layers(true), 8, WithHostTier(hostBytes))
				succeed(b, err)
				succeed(b, cache.Fill(b.Context(), nil))
				b.StopTimer()
				succeed(b, arena.Free())
				b.StartTimer()
			}
		})
	}
}

// skewedRoutes returns the routing of some tokens, in which every layer has its favourites.
func skewedRoutes(seed uint64, steps, experts, k int) [][]int {
	zipf := rand.NewZipf(rand.New(rand.NewPCG(seed, 0)), 1.6, float64(experts)/16, uint64(experts-1))
	routes := make([][]int, steps)
	for i := range routes {
		for len(routes[i]) < k {
			if e := int(zipf.Uint64()); !slices.Contains(routes[i], e) {
				routes[i] = append(routes[i], e)
			}
		}
	}
	return routes
}

// policyBench runs steps through a table whose slots have no memory.
type policyBench struct {
	table        *slotTable
	hits, misses int
}

func newPolicyBench(newPolicy func() Policy, layers, experts, slots int) *policyBench {
	all := slices.Repeat([]Layer{{Experts: experts, Slot: NewSlotLayout(256)}}, layers)
	p := &policyBench{table: newSlotTable(planClasses(256*slots, all), all, newPolicy)}
	p.table.classes[0].addSlots(0, nil, slots, 256)
	return p
}

func (p *policyBench) step(layer int, experts []int) {
	t, class := p.table, p.table.classes[0]
	for _, e := range experts {
		if s := t.at(ExpertKey{layer, e}); s != nil {
			s.pins++
			p.hits++
		}
	}
	class.policy.Step(layer, experts)
	for _, e := range experts {
		if k := (ExpertKey{layer, e}); t.at(k) == nil {
			s := class.spare()
			if s == nil {
				s = t.victim(class, t.unpinned)
			}
			t.assign(s, k, 0)
			p.misses++
		}
	}
	for _, e := range experts {
		t.at(ExpertKey{layer, e}).unpin()
	}
}

// BenchmarkPolicyStep measures a step of one of 48 layers, with its evictions.
func BenchmarkPolicyStep(b *testing.B) {
	for _, c := range []struct {
		name           string
		policy         func() Policy
		experts, slots int
	}{
		{"default/128-experts/1536-slots", LongestWait, 128, 1536},
		{"default/128-experts/6000-slots", LongestWait, 128, 6000},
		{"default/512-experts/6000-slots", LongestWait, 512, 6000},
		{"lru/512-experts/6000-slots", LRU, 512, 6000},
	} {
		b.Run(c.name, func(b *testing.B) {
			p, routes := newPolicyBench(c.policy, 48, c.experts, c.slots), skewedRoutes(1, 48*1000, c.experts, 8)
			for i, experts := range routes {
				p.step(i%48, experts)
			}
			p.misses = 0
			for i := 0; b.Loop(); i++ {
				p.step(i%48, routes[i%len(routes)])
			}
			b.ReportMetric(float64(p.misses)/float64(b.N), "misses/op")
		})
	}
}

// BenchmarkHit measures a whole step that finds its eight experts in place.
func BenchmarkHit(b *testing.B) {
	dev, s := linkDevice(b)
	m := newExpertFile(b, 128, []int{256})
	_, cache := openCache(b, dev, m.slots(32), m.layers())
	succeed(b, cache.Fill(b.Context(), nil))
	r := Request{Experts: firstExperts(8)}
	b.ReportAllocs()
	for b.Loop() {
		lease, err := cache.Acquire(b.Context(), r)
		if err != nil || cmp.Or(lease.Await(b.Context(), s), lease.Release(s)) != nil {
			b.Fatal("a step failed: ", err)
		}
	}
}
