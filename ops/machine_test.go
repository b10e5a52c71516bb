package ops_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/ops"
)

func uploaded(rt *ops.Runtime) (x, onDevice *gorgonia.Node) {
	x = input(gorgonia.NewGraph(), "x", random(1, 4, 4))
	return x, must(ops.Upload(x, rt))
}

func TestStockArithmeticRunsOnTheDevice(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		rt := newRuntime(t, dev)
		formula := func(a, b *gorgonia.Node) *gorgonia.Node {
			sum := must(gorgonia.Add(a, b))
			return must(gorgonia.Sub(must(gorgonia.HadamardProd(sum, b)), must(gorgonia.Neg(sum))))
		}
		g := gorgonia.NewGraph()
		want := runBare(t, formula(input(g, "a", random(1, 3, 5)), input(g, "b", random(2, 3, 5))))
		g = gorgonia.NewGraph()
		a, b := must(ops.Upload(input(g, "a", random(1, 3, 5)), rt)), must(ops.Upload(input(g, "b", random(2, 3, 5)), rt))
		wantBits(t, "formula", runMachine(t, must(ops.Download(formula(a, b)))), want)
	})
}

func TestNoStockOpOnADeviceValueCrashesAnyMachine(t *testing.T) {
	t.Chdir(t.TempDir()) // a LispMachine that fails leaves err.dot behind
	rt := guarded(t)
	type node = *gorgonia.Node
	var read gorgonia.Value
	for name, build := range map[string]func(x, d node) (node, error){
		"Mul":        func(_, d node) (node, error) { return gorgonia.Mul(d, d) },
		"Div":        func(_, d node) (node, error) { return gorgonia.HadamardDiv(d, d) },
		"Transpose":  func(_, d node) (node, error) { return gorgonia.Transpose(d) },
		"Reshape":    func(_, d node) (node, error) { return gorgonia.Reshape(d, tensor.Shape{16}) },
		"Slice":      func(_, d node) (node, error) { return gorgonia.Slice(d, gorgonia.S(1)) },
		"Sum":        func(_, d node) (node, error) { return gorgonia.Sum(d) },
		"Max":        func(_, d node) (node, error) { return gorgonia.Max(d, 1) },
		"SoftMax":    func(_, d node) (node, error) { return gorgonia.SoftMax(d) },
		"Sigmoid":    func(_, d node) (node, error) { return gorgonia.Sigmoid(d) },
		"Rectify":    func(_, d node) (node, error) { return gorgonia.Rectify(d) },
		"Dropout":    func(_, d node) (node, error) { return gorgonia.Dropout(d, 0.5) },
		"Concat":     func(x, d node) (node, error) { return gorgonia.Concat(0, x, d) },
		"Gt":         func(_, d node) (node, error) { return gorgonia.Gt(d, d, true) },
		"host+dev":   gorgonia.Add,
		"dev+host":   func(x, d node) (node, error) { return gorgonia.Add(d, x) },
		"dev+scalar": func(_, d node) (node, error) { return gorgonia.Add(d, gorgonia.NewConstant(float32(1))) },
		"Read":       func(_, d node) (node, error) { return gorgonia.Read(d, &read), nil }, //nolint:unparam // the others can fail
	} {
		t.Run(name, func(t *testing.T) {
			g := must(build(uploaded(rt))).Graph()
			_, err := ops.NewMachine(g)
			wantError(t, err, "device value Upload", "ops.Download")
			wantError(t, gorgonia.NewTapeMachine(g).RunAll(), "ops.NewMachine")
			wantError(t, gorgonia.NewLispMachine(g, gorgonia.ExecuteFwdOnly()).RunAll(), "ops.NewMachine")
		})
	}
}

func TestOptionsThatWouldTouchADeviceValueAreRefused(t *testing.T) {
	x, d := uploaded(guarded(t))
	y := must(ops.Download(d))
	must(gorgonia.Grad(must(gorgonia.Sum(y)), x))
	for want, opt := range map[string]gorgonia.VMOpt{
		"WithNaNWatch": gorgonia.WithNaNWatch(), "WithInfWatch": gorgonia.WithInfWatch(),
		"TraceExec": gorgonia.TraceExec(), "BindDualValues": gorgonia.BindDualValues(),
	} {
		_, err := ops.NewMachine(x.Graph(), opt)
		wantError(t, err, want, "device value")
	}
	m := must(ops.NewMachine(x.Graph(), gorgonia.TraceExec(), gorgonia.WithWatchlist(y), gorgonia.BindDualValues(x)))
	check(t, m.RunAll())
	wantBits(t, "traced", floats(y.Value()), floats(x.Value()))
}

func TestAHashCollisionIsRefused(t *testing.T) {
	seen := map[uint32]string{}
	for i := 0; ; i++ {
		name := fmt.Sprint("weight ", i*7919)
		hash := gorgonia.NewScalar(gorgonia.NewGraph(), tensor.Float32, gorgonia.WithName(name)).Hashcode()
		if other, ok := seen[hash]; ok {
			g := gorgonia.NewGraph()
			must(gorgonia.Add(gorgonia.NewScalar(g, tensor.Float32, gorgonia.WithName(name)), gorgonia.NewScalar(g, tensor.Float32, gorgonia.WithName(other))))
			_, err := ops.NewMachine(g)
			wantError(t, err, name, other, "same hash")
			return
		}
		seen[hash] = name
	}
}

func TestADeviceValueIsStaleAfterItsRun(t *testing.T) {
	rt := guarded(t)
	x, d := uploaded(rt)
	runMachine(t, must(ops.Download(d)))
	stale := d.Value().(tensor.Tensor)
	if got := fmt.Sprint(stale); !strings.HasPrefix(got, "float32(4, 4) on ") {
		t.Errorf("it prints as %q", got)
	}
	_, addErr := tensor.Add(stale, stale)
	check(t, gorgonia.Let(x, stale))
	for _, err := range []error{addErr, rt.Engine().Memcpy(random(1, 4, 4), stale), must(ops.NewMachine(x.Graph())).RunAll()} {
		if !errors.Is(err, ops.ErrStale) {
			t.Errorf("got %v, want ErrStale", err)
		}
	}
}

func TestValuesAreFreedAfterTheirLastUse(t *testing.T) {
	const size, depth = 4 << 20, 40
	rt := guarded(t)
	x := must(ops.Upload(input(gorgonia.NewGraph(), "x", random(1, size/4)), rt))
	for range depth / 2 {
		x = must(gorgonia.Add(must(ops.Scale(x, 0.5)), x))
	}
	runMachine(t, must(ops.Download(x)))
	if heap := rt.Stats().Heap; heap.PeakBytes > 10*size || heap.LiveBytes > 64<<10 {
		t.Errorf("a chain of %d values of %d bytes left %+v", depth, size, heap)
	}
}

func TestAnEmptyResultNeverReachesAStockOp(t *testing.T) {
	feed := must(ops.NewFeed(gorgonia.NewGraph(), tensor.Float32, 1, hidden))
	y := must(gorgonia.Tanh(must(ops.MoE(feed.Node(), newModel(1).load(guarded(t))))))
	m := must(ops.NewMachine(y.Graph()))
	wantError(t, m.RunAll(), "no value has been set")
	feed.Set(random(1, 2, 5))
	wantError(t, m.RunAll(), "the value is float32(2, 5), but the feed is float32(1, 32)")
	feed.Set(tensor.New(tensor.Of(tensor.Float32), tensor.WithShape(0, hidden)))
	wantError(t, m.RunAll(), "no tokens")
}

func TestAClosedMachineOrAnEndedContextRunsNothing(t *testing.T) {
	rt := guarded(t)
	s := newStack(rt, loadLayers(rt, 1)...)
	s.feed.Set(random(1, 1, hidden))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := s.machine.Run(ctx); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want context.Canceled", err)
	}
	check(t, s.machine.Close())
	if err := s.machine.RunAll(); !errors.Is(err, device.ErrClosed) {
		t.Errorf("got %v, want ErrClosed", err)
	}
}
