package ops_test

import (
	"cmp"
	"context"
	"sync"
	"testing"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/ops"
)

func TestARunCanBeCancelledWhileAnotherFillsTheArena(t *testing.T) {
	rt, m := guarded(t), newModel(1).describe()
	reading, resume := make(chan struct{}), make(chan struct{})
	began := sync.OnceFunc(func() { close(reading) })
	m.Source = &gatedSource{m.Source, func() error { began(); <-resume; return nil }}
	s, x := newStack(rt, must(rt.NewMoE(m))), random(1, 1, hidden)
	filled := make(chan error)
	go func() { filled <- rt.Prepare(t.Context(), nil) }()
	<-reading

	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	s.feed.Set(x)
	if err := s.machine.Run(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v, want the context's error", err)
	}
	close(resume)
	check(t, <-filled)
	wantBits(t, "the next run", s.run(t, x), newStack(rt, newModel(1).load(rt)).run(t, x))
}

func TestCloseAmidEveryKindOfWorkIsAnErrorToEachAndLeaksNothing(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for round := range 8 {
			rt := must(ops.NewRuntime(ops.Device(dev), ops.ExpertMemory(0)))
			layers, cache, e := loadLayers(rt, 2), rt.NewKVCache(), rt.Engine()
			work := []func() error{
				func() error { _, err := rt.Cleanup(); return err },
				func() error { _, err := rt.NewMoE(newModel(3).describe()); return err },
				func() error {
					mem, err := e.Alloc(100_000)
					if err != nil {
						return err
					}
					return cmp.Or(e.Memset(mem, byte(1)), e.Free(mem, 0))
				},
			}
			for _, s := range []stack{newStack(rt, layers...), newStack(rt, layers...), newDecoder(rt, cache, hidden, true)} {
				s.feed.Set(random(1, 3, hidden))
				work = append(work, func() error { return s.machine.Run(t.Context()) })
			}
			var workers sync.WaitGroup
			for _, do := range work {
				workers.Go(func() {
					var err error
					for err == nil {
						err = do()
					}
					if !errors.Is(err, device.ErrClosed) {
						t.Errorf("got %v, want ErrClosed", err)
					}
				})
			}
			time.Sleep(time.Duration(round) * 2 * time.Millisecond)
			check(t, rt.Close())
			workers.Wait()
			check(t, cache.Close())
		}
	})
}

type panickingCheck struct{ moe.Source }

func (panickingCheck) Check() error { panic("no such file") }

func TestACheckThatPanicsFailsItsRunAndLetsTheRuntimeClose(t *testing.T) {
	rt, m := guarded(t), newModel(1).describe()
	m.Source = panickingCheck{m.Source}
	s := newStack(rt, must(rt.NewMoE(m)))
	s.feed.Set(random(1, 1, hidden))
	wantError(t, s.machine.RunAll(), "panic: no such file")
	check(t, rt.Close())
}
