package ops_test

import (
	"log"
	"log/slog"
	"strings"
	"testing"

	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/ops"
)

// defaultLog returns what slog.Default receives until the test ends.
func defaultLog(t *testing.T) *strings.Builder {
	text, before := new(strings.Builder), log.Writer()
	log.SetOutput(text)
	t.Cleanup(func() { log.SetOutput(before) })
	return text
}

// prepareSmallLayer loads 64 experts of 8 KiB into a new runtime, and closes it.
func prepareSmallLayer(t *testing.T, opts ...ops.Option) device.Info {
	t.Helper()
	zeros := tensor.New(tensor.Of(tensor.Float32), tensor.WithShape(64, 32, 32))
	rt := must(ops.NewRuntime(append(opts, ops.ExpertMemory(0))...))
	must(rt.NewMoE(must(ops.ExpertTensors{Up: zeros, Down: zeros}.Layer(nil, 1))))
	check(t, rt.Prepare(t.Context(), nil))
	check(t, rt.Close())
	return rt.Info()
}

func TestFallingBackToTheCPUWarnsOnTheDefaultLoggerUnlessOneIsGiven(t *testing.T) {
	logged := defaultLog(t)
	var own strings.Builder
	prepareSmallLayer(t, ops.DeviceName("cpu"))
	prepareSmallLayer(t, ops.Logger(slog.New(slog.NewTextHandler(&own, nil))))
	if logged.Len() > 0 || !strings.Contains(own.String(), "level=INFO") {
		t.Errorf("the default logger got %q, and the given one %q", logged, &own)
	}
	fellBack := prepareSmallLayer(t).Kind == device.CPU
	for _, text := range []*strings.Builder{logged, &own} {
		if _, warning, _ := strings.Cut(text.String(), "WARN"); strings.Contains(warning, "running on the CPU") != fellBack {
			t.Errorf("fell back: %v, but the log has %q", fellBack, text)
		}
	}
}

func TestLosingTheHostTierWarnsOnTheDefaultLogger(t *testing.T) {
	logged, dev := defaultLog(t), devicetest.Watch(t, devicetest.Discrete(host.New()))
	dev.LimitPinned(2<<20 + 400<<10) // a run stages its transfers in 2 MiB
	prepareSmallLayer(t, ops.Device(dev))
	if text := logged.String(); strings.Count(text, "\n") != 1 || !strings.Contains(text, "WARN pinning was refused") {
		t.Errorf("the log has %q", text)
	}
}
