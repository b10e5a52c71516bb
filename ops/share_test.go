package ops_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/internal/testing/needs"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/memory"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

// firstLayer returns a stack that runs a file's first layer twice, and a maker of its inputs.
func firstLayer(t *testing.T, rt *ops.Runtime, path string) (stack, func(seed int) *tensor.Dense) {
	ckpt := must(checkpoint.Open(path))
	t.Cleanup(func() { check(t, ckpt.Close()) })
	layer, n := must(rt.LoadMoE(ckpt, 0)), ckpt.Config().Hidden
	return newStackOf(rt, n, layer, layer), func(seed int) *tensor.Dense { return random(uint64(seed), 1, n) }
}

func TestSharingMissesWithTheCPUChangesNoBit(t *testing.T) {
	files := map[string]string{"quantised": reference.Gopher(t), "biased": reference.Path(t, "models", "gpt_oss", "model.gguf")}
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for name, path := range files {
			alone, x := firstLayer(t, newRuntime(t, dev), path)
			for _, threads := range []int{1, 0} {
				rt := newRuntime(t, dev, ops.ExpertShare(0.5), ops.ShareMisses(), ops.ShareThreads(threads))
				never := newRuntime(t, dev, ops.ExpertShare(0.5), ops.NoShareMisses())
				shared, _ := firstLayer(t, rt, path)
				unshared, _ := firstLayer(t, never, path)
				for seed := range 40 {
					want := alone.run(t, x(seed))
					wantBits(t, name, shared.run(t, x(seed)), want)
					wantBits(t, name, unshared.run(t, x(seed)), want)
				}
				if cache := rt.Stats().Cache; (cache.Diverted > 0) != sharesOn(dev, cache) || never.Stats().Cache.Diverted > 0 {
					t.Errorf("%s: the CPU computed %d experts, and %d when told not to", name, cache.Diverted, never.Stats().Cache.Diverted)
				}
			}
		}
	})
}

// sharesOn reports whether a run could share: on a device with a link, which has pinned the file.
func sharesOn(dev device.Device, cache memory.CacheStats) bool {
	return !dev.Info().Integrated && cache.Source.Bytes == 0
}

// stalling is a policy that holds up the host, while the device runs on.
type stalling struct {
	memory.Policy
	steps *int
}

func (p stalling) Step(layer int, experts []int) {
	if *p.steps++; *p.steps%8 == 1 {
		time.Sleep(kernel.HostDeadline * 3 / 2)
	}
	p.Policy.Step(layer, experts)
}

func TestADeviceGoesOnWithoutAHostThatStalls(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		policy := ops.Policy(func() memory.Policy { return stalling{memory.LongestWait(), new(int)} })
		stalled, x := firstLayer(t, newRuntime(t, dev, ops.ExpertShare(0.25), ops.ShareMisses(), policy), reference.Gopher(t))
		alone, _ := firstLayer(t, newRuntime(t, dev), reference.Gopher(t))
		for seed := range 16 {
			wantBits(t, "after a stall", stalled.run(t, x(seed)), alone.run(t, x(seed)))
		}
	})
}

func TestAFileThatShrinksUnderTheSharingCPUIsAnError(t *testing.T) {
	needs.UnlockedFiles(t)
	path := filepath.Join(t.TempDir(), "model.gguf")
	check(t, os.WriteFile(path, must(os.ReadFile(reference.Gopher(t))), 0o600))
	dev := devicetest.Delay(devicetest.Discrete(host.New()), 1)
	defer dev.Close()
	rt := must(ops.NewRuntime(ops.Device(dev), ops.ExpertShare(0.25), ops.ShareMisses()))
	defer rt.Close() // the copies fault too, and poison this device
	s, x := firstLayer(t, rt, path)
	s.run(t, x(0))
	check(t, os.Truncate(path, 0))
	s.feed.Set(x(1))
	wantError(t, s.machine.Run(t.Context()), path, "changed while in use", "has 0")
}
