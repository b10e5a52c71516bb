package ops

import (
	"cmp"
	"context"
	"io"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/cuda"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/ops/internal/exec"
	"github.com/sluice/sluice/streams"
)

const (
	defaultStreams   = 6
	defaultRingSlots = 8
)

// A Runtime holds weights on one device, and one cache for the experts of all its layers. It is
// safe for concurrent use.
type Runtime struct {
	core   *exec.Core
	engine *Engine
	owned  []io.Closer // what NewRuntime opened, in order
	close  sync.Once
}

// NewRuntime returns a runtime on the best device, unless an option names one.
func NewRuntime(opts ...Option) (*Runtime, error) {
	cfg := config{Config: exec.Config{RingSlots: defaultRingSlots}}
	for _, opt := range opts {
		if err := opt(&cfg); err != nil {
			return nil, err
		}
	}
	cfg.Logger = cmp.Or(cfg.Logger, defaultLogger())
	rt := &Runtime{}
	if cfg.Streams == nil {
		if err := rt.openStreams(&cfg); err != nil {
			_ = rt.closeOwned() // the first error is the one to report
			return nil, err
		}
	}
	rt.core = exec.New(cfg.Config)
	rt.engine = &Engine{core: rt.core, blocks: map[uintptr]*exec.Block{}}
	return rt, nil
}

func (rt *Runtime) openStreams(cfg *config) error {
	if cfg.device == nil {
		dev, err := openDevice(cfg.deviceName, cfg.Logger)
		if err != nil {
			return err
		}
		cfg.device, rt.owned = dev, append(rt.owned, dev)
	}
	pool, err := streams.WithSize(cfg.device, defaultStreams)
	if err != nil {
		return err
	}
	cfg.Streams, rt.owned = pool, append(rt.owned, pool)
	return nil
}

func openDevice(name string, log *slog.Logger) (device.Device, error) {
	switch kind, number, numbered := strings.Cut(strings.ToLower(strings.TrimSpace(name)), ":"); {
	case (kind == "auto" || kind == "") && !numbered:
		dev, err := cuda.Open(0)
		if errors.Is(err, cuda.ErrUnavailable) {
			log.Warn("running on the CPU", "reason", err.Error())
			return host.New(), nil
		}
		return dev, err
	case kind == "cpu" && !numbered:
		return host.New(), nil
	case kind == "cuda" && !numbered:
		return cuda.Open(0)
	case kind == "cuda":
		if ordinal, err := strconv.ParseUint(number, 10, 16); err == nil {
			return cuda.Open(int(ordinal))
		}
	}
	return nil, errors.Errorf("unknown device %q: use auto, cpu, cuda or cuda:N", name)
}

// Info describes the runtime's device.
func (rt *Runtime) Info() device.Info { return rt.core.Info() }

// Engine returns the allocator of the runtime's tensors.
func (rt *Runtime) Engine() *Engine { return rt.engine }

// Reserve makes an automatic expert budget leave that many more bytes of the device free, for
// instance for KV caches. Call it before [Runtime.Prepare].
func (rt *Runtime) Reserve(bytes int) { rt.core.Reserve(max(bytes, 0)) }

// ReserveScratch is [Runtime.Reserve] for what a run takes and gives back, so the largest call counts
// and not their sum. Without it the budget leaves a guess, which is smaller on a small device.
func (rt *Runtime) ReserveScratch(bytes int) { rt.core.ReserveScratch(bytes) }

// Prepare cuts the arena for the layers loaded so far and fills it, reporting to progress if that
// is not nil. Otherwise the first run does so. Loading another layer later makes the next run of it
// cut the arena again, empty. A later call, as after an error, fills whatever slots are still empty.
func (rt *Runtime) Prepare(ctx context.Context, progress func(done, total int)) error {
	return rt.core.Do(ctx, func(q *exec.Queue) { exec.Prepare(q.Run, progress) })
}

// A Plan is how a runtime would divide its memory, in bytes.
type Plan struct {
	ExpertBytes int // all routed experts
	SlotBytes   int // the largest expert, which is the smallest arena that works
	ArenaBytes  int
	HostBytes   int // pinned RAM that holds experts
}

// Plan returns what the runtime's budgets would come to if it loaded these layers, and denseBytes
// of other weights. It loads nothing.
func (rt *Runtime) Plan(layers []moe.Layer, denseBytes int) (Plan, error) {
	for i, l := range layers {
		if err := l.Validate(); err != nil {
			return Plan{}, errors.Wrapf(err, "layer %d", i)
		}
	}
	plan, err := rt.core.Plan(layers, denseBytes)
	return Plan(plan), err
}

// Cleanup returns idle memory to the device, moving live values where that empties pages, and
// reports how many bytes it moved. It is worth calling after an unusually long prompt.
func (rt *Runtime) Cleanup() (moved int, err error) {
	err = rt.do(func(q *exec.Queue) { moved = exec.Cleanup(q.Run) })
	return moved, err
}

// Close waits for the runs in flight, and releases everything the runtime holds. Using it, or what
// came from it, is then an error that matches [device.ErrClosed].
func (rt *Runtime) Close() (err error) {
	rt.close.Do(func() { err = cmp.Or(rt.core.Close(), rt.closeOwned()) })
	return err
}

func (rt *Runtime) closeOwned() (err error) {
	for _, c := range slices.Backward(rt.owned) {
		err = cmp.Or(err, c.Close())
	}
	return err
}

func (rt *Runtime) do(f func(*exec.Queue)) error { return rt.core.Do(context.Background(), f) }
