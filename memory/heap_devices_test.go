package memory

import (
	"flag"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/pkg/errors"
	"pgregory.net/rapid"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
)

func (p *heapProbe) injected(err error) bool { return errors.Is(err, devicetest.ErrInjected) }

// checkHeapProperty is rapid.Check with a fixed seed, unless -rapid.seed gives another.
func checkHeapProperty(t *testing.T, property func(*rapid.T)) {
	if seed := flag.Lookup("rapid.seed").Value; seed.String() == "0" {
		heapOK(t, seed.Set("1"))
		defer func() { heapOK(t, seed.Set("0")) }()
	}
	rapid.Check(t, property)
}

func heapSoakOperations() int {
	build, _ := debug.ReadBuildInfo()
	if testing.Short() || slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return 50_000
	}
	return 1_000_000
}

// failEachHeapCall runs scenario with its first device call failing, then its second, and so on
// until it runs through. Each round checks for leaks.
func failEachHeapCall(t *testing.T, scenario func(*testing.T, device.Device)) {
	for call, fired := 0, true; fired && !t.Failed(); call++ {
		fired = false // stays so if -run leaves the subtest out
		t.Run("", func(t *testing.T) {
			dev := devicetest.Watch(t, devicetest.Delay(devicetest.Discrete(host.New()), 1))
			dev.FailAt(call)
			scenario(t, dev)
			fired = dev.Fired()
		})
	}
}
