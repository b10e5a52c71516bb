package ops_test

import (
	"os"
	"path/filepath"
	"testing"

	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/internal/testing/needs"
	"github.com/sluice/sluice/internal/testing/reference"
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

func TestSharingMissesWithTheCPUChangesOnlyTheRounding(t *testing.T) {
	files := map[string]string{"quantised": reference.Gopher(t), "biased": reference.Path(t, "models", "gpt_oss", "model.gguf")}
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for name, path := range files {
			for _, share := range []float64{0, 0.5} {
				rt := newRuntime(t, dev, ops.Exact(), ops.ExpertShare(share), ops.ShareMisses())
				shared, x := firstLayer(t, rt, path)
				alone, _ := firstLayer(t, newRuntime(t, dev, ops.Exact()), path)
				for seed := range 40 {
					wantClose(t, name, shared.run(t, x(seed)), alone.run(t, x(seed)), 1e-4)
				}
				// Only a delaying device is sure to be slower than the CPU with experts this small.
				if n := rt.Stats().Cache.Diverted; n == 0 && share > 0 && filepath.Base(t.Name()) == "discrete" || n > 0 && dev.Info().Integrated {
					t.Errorf("%s at %v: the CPU computed %d experts", name, share, n)
				}
			}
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
