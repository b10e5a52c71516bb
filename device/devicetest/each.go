package devicetest

import (
	"strings"
	"sync"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/cuda"
	"github.com/sluice/sluice/device/host"
)

// Each runs test as a subtest on each of the standard devices, under [Watch]:
//
//	host          the CPU
//	discrete      the CPU under Discrete and Delay
//	cuda          the first GPU, in a build with the tag gpu
//	cuda-delayed  the same under Delay
func Each(t *testing.T, test func(t *testing.T, dev device.Device)) {
	t.Helper()
	t.Run("host", func(t *testing.T) { test(t, Watch(t, host.New())) })
	t.Run("discrete", func(t *testing.T) { test(t, Watch(t, Delay(Discrete(host.New()), 1))) })

	gpu, err := openGPU()
	if errors.Is(err, cuda.ErrUnavailable) {
		return
	}
	check(t, err)
	t.Run("cuda", func(t *testing.T) { test(t, Watch(t, keptOpen{gpu})) })
	t.Run("cuda-delayed", func(t *testing.T) { test(t, Watch(t, Delay(keptOpen{gpu}, 1))) })
}

// All tests share one GPU device, as starting a context and loading modules takes seconds.
var openGPU = sync.OnceValues(func() (device.Device, error) { return cuda.Open(0) })

type keptOpen struct{ device.Device }

func (keptOpen) Close() error { return nil }

// Watch wraps d for the length of a test. At the end, after any cleanups that the test registers
// later, it fails the test if anything that d handed out has leaked, and closes d.
func Watch(t testing.TB, d device.Device) *Faulty {
	f := NewFaulty(d)
	t.Cleanup(func() {
		if leaks := f.Leaks(); len(leaks) > 0 && !t.Failed() && !t.Skipped() {
			t.Errorf("%d leaks on %s: %s", len(leaks), d.Info().Name, strings.Join(leaks[:min(len(leaks), 10)], ", "))
		}
		if err := f.Close(); err != nil {
			t.Errorf("closing %s: %v", d.Info().Name, err)
		}
	})
	return f
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
