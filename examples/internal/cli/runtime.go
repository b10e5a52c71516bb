package cli

import (
	"cmp"
	"log/slog"
	"runtime"
	"slices"

	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/ops"
)

// NewRuntime opens the device with the budgets that the flags give, and then any extra options. Its
// warnings go to the console. -threads takes effect here, for the whole process.
func (m *Model) NewRuntime(con Console, extra ...ops.Option) (*ops.Runtime, error) {
	if n := m.flags.threads; n > 0 {
		runtime.GOMAXPROCS(min(n, runtime.NumCPU()))
	}
	// Opening warns only of a build without CUDA, and the commands name the device anyway.
	var level slog.LevelVar
	level.Set(slog.LevelError)
	warnings := slog.New(slog.NewTextHandler(con.Err, &slog.HandlerOptions{Level: &level}))
	opts := slices.Concat(m.flags.runtimeOptions(), []ops.Option{ops.Logger(warnings)}, extra)
	rt, err := ops.NewRuntime(opts...)
	if err != nil {
		return nil, err
	}
	level.Set(slog.LevelWarn)
	if err := m.checkBudgets(rt); err != nil {
		rt.Close()
		return nil, err
	}
	return rt, nil
}

func (f *Flags) runtimeOptions() []ops.Option {
	opts := slices.Concat(
		[]ops.Option{ops.DeviceName(f.Device), ops.ShareThreads(f.shareThreads)},
		f.ExpertMemory.options(ops.ExpertMemory, ops.ExpertShare),
		f.HostMemory.options(ops.HostMemory, ops.HostShare))
	if f.exact {
		opts = append(opts, ops.Exact())
	}
	if f.directIO {
		opts = append(opts, ops.DirectIO())
	}
	if f.shareMisses {
		opts = append(opts, ops.ShareMisses())
	} else if f.Given("share-misses") {
		opts = append(opts, ops.NoShareMisses())
	}
	return opts
}

func (m *Model) checkBudgets(rt *ops.Runtime) error {
	f := m.flags
	if !f.ExpertMemory.bare && !f.HostMemory.bare {
		return nil
	}
	var layers []moe.Layer
	for i := range m.Layers() {
		l, err := m.Layer(i)
		if err != nil {
			return err
		}
		layers = append(layers, l)
	}
	plan, err := rt.Plan(layers, 0)
	if err != nil {
		return err
	}
	return cmp.Or(f.ExpertMemory.check("-expert-memory", plan.SlotBytes), f.HostMemory.check("-host-memory", plan.SlotBytes))
}
