package llm_test

import (
	"math"
	"slices"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

var (
	onCPU    = ops.DeviceName("cpu")
	resident = ops.ExpertShare(1)
	oneSlot  = ops.ExpertMemory(0)
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func ggufOf(t testing.TB, family string) string {
	return reference.Path(t, "models", family, "model.gguf")
}

// start opens a checkpoint and a runtime, for the length of the test.
func start(t testing.TB, path string, opts ...ops.Option) (*ops.Runtime, *checkpoint.Checkpoint) {
	t.Helper()
	ckpt, err := checkpoint.Open(path)
	check(t, err)
	t.Cleanup(func() { check(t, ckpt.Close()) })
	rt, err := ops.NewRuntime(opts...)
	check(t, err)
	t.Cleanup(func() { check(t, rt.Close()) })
	return rt, ckpt
}

func load(t testing.TB, path string, opts ...ops.Option) *llm.Model {
	t.Helper()
	rt, ckpt := start(t, path, opts...)
	m, err := llm.Load(rt, ckpt, llm.Options{})
	check(t, err)
	return m
}

func sequence(t testing.TB, m *llm.Model) *llm.Sequence {
	t.Helper()
	s, err := m.NewSequence()
	check(t, err)
	t.Cleanup(func() { check(t, s.Close()) })
	return s
}

func next(t testing.TB, s *llm.Sequence, ids ...int) []float32 {
	t.Helper()
	logits, err := s.Append(t.Context(), ids)
	check(t, err)
	return slices.Clone(logits)
}

// whole returns the logits of every position, from one Append.
func whole(t testing.TB, m *llm.Model, ids []int) (logits []float32) {
	t.Helper()
	_, err := sequence(t, m).Append(t.Context(), ids, llm.AllLogits(func(rows []float32) error {
		logits = append(logits, rows...)
		return nil
	}))
	check(t, err)
	return logits
}

// stepwise returns the logits of every position, from an Append for each.
func stepwise(t testing.TB, s *llm.Sequence, ids []int) (logits []float32) {
	t.Helper()
	for _, id := range ids {
		logits = append(logits, next(t, s, id)...)
	}
	return logits
}

// mustMatch holds logits to the tolerance for their arithmetic: every row if it is all float32, and
// otherwise the median row, since rounding can flip an expert.
func mustMatch(t *testing.T, got, want []float32, vocabulary int, family string, exact bool) {
	t.Helper()
	median, worst := reference.RowErrors(got, want, vocabulary)
	t.Logf("median row %.2g, worst %.2g", median, worst)
	switch {
	case !exact && !(median <= 3e-2):
		t.Errorf("the median row is off by %.3g", median)
	case exact && family == "gpt_oss" && !(worst <= 5e-3), exact && family != "gpt_oss" && !(worst <= 1e-3):
		t.Errorf("the worst row is off by %.3g", worst)
	}
}

// arithmetics runs test with the device's usual rounding, and on a CPU also with none. It says
// whether the result should be exact, given whether any weight is quantised.
func arithmetics(t *testing.T, dev device.Device, quantised bool, test func(t *testing.T, exact bool, opts ...ops.Option)) {
	cpu := dev.Info().Kind == device.CPU
	t.Run("default", func(t *testing.T) { test(t, cpu && !quantised, ops.Device(dev)) })
	if cpu && quantised {
		t.Run("exact", func(t *testing.T) { test(t, true, ops.Device(dev), ops.Exact()) })
	}
}

func sameBits(a, b []float32) bool {
	return len(a) > 0 && slices.EqualFunc(a, b, func(x, y float32) bool { return x == y && math.Signbit(float64(x)) == math.Signbit(float64(y)) })
}

// hasFP4 reports whether the experts of a reference are quantised.
func hasFP4(family string) bool { return family == "gpt_oss" || family == "deepseek_v4" }
