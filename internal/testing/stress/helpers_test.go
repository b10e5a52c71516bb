package stress

import (
	"flag"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

var (
	all   = flag.Bool("all", false, "fail every device call, and not a sample")
	steps = flag.Int("steps", 900, "layer steps that each load test takes on each device")
	seed  = flag.Uint64("seed", 1, "of the load tests")
)

// must panics on an error, which in a test's own setting up is no finding.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (tier Tier) on(dev device.Device) []ops.Option {
	return append([]ops.Option{ops.Device(dev)}, tier.Options...)
}

// load returns a runtime and the models at paths, for the length of the test.
func load(t testing.TB, opts []ops.Option, paths ...string) (rt *ops.Runtime, models []*llm.Model) {
	t.Helper()
	var ckpts []*checkpoint.Checkpoint
	for _, path := range paths {
		ckpt := must(checkpoint.Open(path))
		t.Cleanup(func() { check(t, ckpt.Close()) })
		ckpts = append(ckpts, ckpt)
	}
	rt = must(ops.NewRuntime(opts...))
	t.Cleanup(func() { check(t, rt.Close()) })
	for _, ckpt := range ckpts {
		models = append(models, must(llm.Load(rt, ckpt, llm.Options{})))
	}
	return rt, models
}
