package ops_test

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/internal/format/trace"
	"github.com/sluice/sluice/memory"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/ops"
	"github.com/sluice/sluice/streams"
)

func TestGoroutinesShareOneSlotAndGetTheBitsTheyGetAlone(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for name, allocator := range map[string]streams.Allocator{
			"pooled": must(streams.WithSize(dev, 3)), "single": must(streams.NewSingle(dev)), "per owner": streams.NewPerOwner(dev),
		} {
			rt := must(ops.NewRuntime(ops.Streams(allocator), ops.ExpertMemory(0)))
			layers := loadLayers(rt, 2)
			alone := newStack(rt, layers...)
			var wg sync.WaitGroup
			for i := range 8 {
				x := random(uint64(i), 1+i%3, hidden)
				want, s := alone.run(t, x), newStack(rt, layers...)
				wg.Go(func() {
					for range 5 {
						wantBits(t, name, s.run(t, x), want)
					}
				})
			}
			wg.Wait()
			check(t, rt.Close())
			check(t, allocator.Close())
		}
	})
}

// A gatedSource calls before ahead of each read.
type gatedSource struct {
	moe.Source
	before func() error
}

func (s *gatedSource) ReadExpert(expert int, part moe.Part, offset int, dst []byte) error {
	if s.before != nil {
		if err := s.before(); err != nil {
			return err
		}
	}
	return s.Source.ReadExpert(expert, part, offset, dst)
}

// gatedStack returns a prepared runtime with one slot, whose every step reads the source.
func gatedStack(t *testing.T, dev device.Device) (*ops.Runtime, stack, *gatedSource) {
	t.Helper()
	rt := newRuntime(t, dev, ops.ExpertMemory(0), ops.HostMemory(0))
	m := newModel(1).describe()
	source := &gatedSource{Source: m.Source}
	m.Source = source
	s := newStack(rt, must(rt.NewMoE(m)))
	check(t, rt.Prepare(t.Context(), nil))
	return rt, s, source
}

func TestARunThatIsCancelledOrFailsLeavesTheRuntimeUsable(t *testing.T) {
	errDisk := errors.New("the disk is on fire")
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for want, readErr := range map[error]error{context.Canceled: nil, errDisk: errDisk} {
			_, s, source := gatedStack(t, dev)
			x := random(1, 9, hidden)
			bits := s.run(t, x)
			ctx, cancel := context.WithCancel(t.Context())
			source.before = func() error {
				if ctx.Err() != nil {
					return nil
				}
				if readErr == nil {
					cancel()
				}
				return readErr
			}
			if err := s.machine.Run(ctx); !errors.Is(err, want) {
				t.Errorf("got %v, want %v", err, want)
			}
			cancel()
			wantBits(t, "the next run", s.run(t, x), bits)
		}
	})
}

func TestCloseWaitsForARunAndRefusesTheNext(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		rt, s, source := gatedStack(t, dev)
		x := random(1, 9, hidden)
		want := s.run(t, x)
		closed := make(chan error, 1)
		source.before = func() func() error {
			var once sync.Once
			return func() error {
				once.Do(func() {
					go func() { closed <- rt.Close() }()
					time.Sleep(20 * time.Millisecond)
					if len(closed) > 0 {
						t.Error("Close did not wait")
					}
				})
				return nil
			}
		}()
		wantBits(t, "the run in flight", s.run(t, x), want)
		check(t, <-closed)

		_, loadErr := rt.NewMoE(newModel(1).describe())
		_, allocErr := rt.Engine().Alloc(1)
		for _, err := range []error{s.machine.Run(t.Context()), loadErr, allocErr, rt.Prepare(t.Context(), nil)} {
			if !errors.Is(err, device.ErrClosed) {
				t.Errorf("got %v, want ErrClosed", err)
			}
		}
	})
}

func TestTenThousandRunsLeaveMemoryFlat(t *testing.T) {
	type holding struct{ device, pinned, live, allocations int }
	runs := 10_000
	if testing.Short() {
		runs = 500
	}
	dev := must(ops.NewRuntime(ops.ExpertShare(0.25), ops.HostMemory(0)))
	defer dev.Close()
	for _, rt := range []*ops.Runtime{dev, guarded(t, ops.ExpertShare(0.25))} {
		s := newStack(rt, loadLayers(rt, 1)...)
		measure := func(runs int) (holding, uint64) {
			for i := range runs {
				s.run(t, random(uint64(i%30), 1+i%3, hidden))
			}
			var m runtime.MemStats
			runtime.GC()
			runtime.ReadMemStats(&m)
			stats := rt.Stats()
			return holding{stats.DeviceBytes, stats.PinnedBytes, stats.Heap.LiveBytes, stats.Heap.DeviceAllocs + stats.Workspace.DeviceAllocs}, m.HeapAlloc
		}
		before, goBefore := measure(120) // until every size of scratch memory has been met
		after, goAfter := measure(runs)
		if t.Logf("%s: Go's heap went from %d bytes to %d", rt.Info().Name, goBefore, goAfter); goAfter > goBefore+256<<10 {
			t.Error("Go's heap grew")
		}
		if after != before {
			t.Errorf("memory went from %+v to %+v", before, after)
		}
	}
}

func TestRunningOutOfMemoryGivesTheFiguresAndIsNoLastingHarm(t *testing.T) {
	rt := guarded(t, ops.MemoryLimit(8<<20))
	s := newStack(rt, loadLayers(rt, 1)...)
	x := random(1, 2, hidden)
	want := s.run(t, x)
	s.feed.Set(random(2, 100_000, hidden))
	var oom *memory.OutOfMemoryError
	if err := s.machine.Run(t.Context()); !errors.As(err, &oom) || oom.Wanted != 4*100_000*hidden || oom.Held+oom.Free != 8<<20 {
		t.Errorf("got %v, want the bytes wanted, held and free", err)
	}
	wantBits(t, "the next run", s.run(t, x), want)
}

func TestAnAutomaticBudgetFitsTheDeviceOrFailsAtLoad(t *testing.T) {
	dev := devicetest.Watch(t, devicetest.Discrete(host.New()))
	dev.LimitMemory(100 << 20)
	rt := newRuntime(t, dev)
	m := newModel(1).describe()
	if plan := must(rt.Plan([]moe.Layer{m}, 0)); plan.ArenaBytes != m.ExpertBytes() || plan.HostBytes != 0 {
		t.Errorf("with room for all, the plan is %+v", plan)
	}
	must(rt.NewMoE(m))
	rt.Reserve(90 << 20)
	err := rt.Prepare(t.Context(), nil)
	wantError(t, err, "100 MiB free", "are needed", "90 MiB reserved")
	if !errors.Is(err, device.ErrOutOfMemory) {
		t.Errorf("%v is not ErrOutOfMemory", err)
	}
}

func TestStatsCountEveryExpertAcrossArenas(t *testing.T) {
	rt := guarded(t, ops.ExpertShare(0.25))
	for i := range 3 { // each new layer cuts the arena again
		runBare(t, must(ops.MoE(input(gorgonia.NewGraph(), "x", random(1, hidden)), newModel(uint64(i)).load(rt))))
	}
	var stats ops.Stats
	check(t, json.Unmarshal(must(json.Marshal(rt.Stats())), &stats))
	all := 3 * newModel(1).describe().ExpertBytes()
	if c := stats.Cache; c.Hits+c.Misses != 3*topK || c.BytesLoaded != c.Misses*all/(3*experts) || stats.ArenaBytes != all/4 {
		t.Errorf("got %+v", stats)
	}
}

func TestATraceHoldsWhatEachTokenChose(t *testing.T) {
	var file bytes.Buffer
	rt := guarded(t, ops.TraceTo(&file, "test"))
	layers, x := loadLayers(rt, 2), random(1, 3, hidden)
	in := input(gorgonia.NewGraph(), "x", x)
	runBare(t, must(gorgonia.Add(must(ops.MoE(in, layers[0])), must(ops.MoE(in, layers[1])))))
	check(t, rt.Close())

	reader := must(trace.NewReader(&file))
	for row := range slices.Chunk(x.Float32s(), hidden) {
		first, _ := newModel(0).route(row)
		second, _ := newModel(1).route(row)
		got, want := must(reader.Next()).IDs, slices.Concat(first, second)
		if !slices.EqualFunc(got, want, func(a int32, b int) bool { return int(a) == b }) {
			t.Errorf("got %v, want %v", got, want)
		}
	}
	if _, err := reader.Next(); !errors.Is(err, io.EOF) {
		t.Errorf("got %v after the last token", err)
	}
}

func TestBadOptionsAreNamed(t *testing.T) {
	for want, opt := range map[string]ops.Option{
		`unknown device "tpu"`:    ops.DeviceName("tpu"),
		`unknown device "cuda:x"`: ops.DeviceName("cuda:x"),
		"from 0 to 1, not 25":     ops.ExpertShare(25),
		"writer is nil":           ops.TraceTo(nil, "model"),
		"cannot be -1 bytes":      ops.HostMemory(-1),
	} {
		_, err := ops.NewRuntime(opt)
		wantError(t, err, want)
	}
}

func TestPrepareFinishesAFillThatFailed(t *testing.T) {
	rt, m, unplugged := guarded(t, ops.ExpertShare(1)), newModel(1).describe(), errors.New("unplugged")
	var mended atomic.Bool
	m.Source = &gatedSource{m.Source, func() error {
		if mended.Load() {
			return nil
		}
		return unplugged
	}}
	s := newStack(rt, must(rt.NewMoE(m)))
	for range 2 {
		if err := rt.Prepare(t.Context(), nil); !errors.Is(err, unplugged) {
			t.Fatalf("got %v, want the source's error", err)
		}
	}
	mended.Store(true)
	check(t, rt.Prepare(t.Context(), nil))
	if s.run(t, random(1, 8, hidden)); rt.Stats().Cache.Misses > 0 {
		t.Errorf("the arena was not filled: %+v", rt.Stats().Cache)
	}
}
