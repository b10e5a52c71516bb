package train_test

import (
	"errors"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"gorgonia.org/gorgonia"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/moe/train"
	"github.com/sluice/sluice/ops"
)

func TestTheBudgetChangesNoBitOf200Steps(t *testing.T) {
	steps := 200
	if testing.Short() {
		steps = 30
	}
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		resident := start(t, dev, ops.ExpertShare(1))
		check(t, resident.trainTo(t.Context(), 1))
		first := resident.loss.Data().(float32)
		check(t, resident.trainTo(t.Context(), steps))
		if last := resident.loss.Data().(float32); !(last < first/2) {
			t.Errorf("the loss went from %v to %v", first, last)
		}
		for name, host := range map[string]float64{"10% resident": 0, "10% resident, with a host tier": 0.6} {
			if host > 0 && dev.Info().Integrated {
				continue
			}
			streamed := start(t, dev, ops.ExpertShare(0.1), ops.HostShare(host))
			check(t, streamed.trainTo(t.Context(), steps))
			wantSame(t, name, streamed.state(t), resident.state(t))
		}
	})
}

func forward(t *testing.T, layer *ops.Layer, tokens, hidden int) []float32 {
	t.Helper()
	y := must(ops.MoE(input(gorgonia.NewGraph(), "x", random(1, tokens, hidden)), layer))
	check(t, gorgonia.NewTapeMachine(y.Graph()).RunAll())
	return y.Value().Data().([]float32)
}

func TestNoCacheServesAnExpertFromBeforeAStep(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		store := newStore(t, adamW, twoLayers(experts)[0])
		trained := load(newRuntime(t, dev, ops.ExpertShare(1)), store)[0]
		watching := load(newRuntime(t, dev, ops.ExpertShare(0.5), ops.HostShare(1)), store)[0]
		before := forward(t, watching, 8, hidden)
		for step := range 3 {
			backward(t, trained, random(1, 8, hidden), random(step, 8, hidden))
			check(t, store.Step())
			want := forward(t, load(newRuntime(t, dev), store)[0], 8, hidden)
			if slices.Equal(want, before) {
				t.Fatal("a step changed nothing")
			}
			before = want
			for _, layer := range []*ops.Layer{trained, watching} {
				wantSame(t, "a used cache and a fresh one", reference.Bytes(forward(t, layer, 8, hidden)), reference.Bytes(want))
			}
		}
	})
}

func TestOnlyExpertsThatSawTokensAreReadOrChanged(t *testing.T) {
	l := twoLayers(experts)[0]
	store := newStore(t, adamW, l)
	rt := newRuntime(t, nil, ops.ExpertShare(1))
	layer := load(rt, store)[0]
	g := gorgonia.NewGraph()
	x, ids := input(g, "x", random(1, 2, hidden)), input(g, "ids", dense([]int{7, 2, 2, 4}, 2, topK))
	must(gorgonia.Sum(must(ops.MoEFromRouting(x, ids, input(g, "weights", random(2, 2, topK)), layer))))
	check(t, gorgonia.NewLispMachine(g).RunAll())
	check(t, store.Step())
	for e := range experts {
		if changed := !slices.Equal(read(l, moe.Down, e), read(store.Layers()[0], moe.Down, e)); changed != (e == 2 || e == 4 || e == 7) {
			t.Errorf("expert %d changed: %v", e, changed)
		}
	}
	forward(t, layer, 500, hidden)
	if stats := rt.Stats().Cache; stats.Misses != 3 || stats.Hits != 2*3+experts-3 {
		t.Errorf("there were %d misses and %d hits, want a miss for each of the 3 that changed", stats.Misses, stats.Hits)
	}
}

func TestQuantisedLayersAreCopiedAsTheyDecode(t *testing.T) {
	for _, path := range []string{reference.Gopher(t), reference.Path(t, "models", "qwen3_moe_fp8", "hf"), reference.Path(t, "models", "deepseek_v4", "hf")} {
		ckpt := must(checkpoint.Open(path))
		t.Cleanup(func() { check(t, ckpt.Close()) })
		l := must(ckpt.Layer(ckpt.Layers() - 1))
		rt := newRuntime(t, nil, ops.Exact())
		got := forward(t, load(rt, newStore(t, descend, l))[0], 40, l.Hidden)
		wantClose(t, l.FFN.Up.String(), got, forward(t, must(rt.NewMoE(l)), 40, l.Hidden), 1e-5)
	}
}

// Under the race detector this also shows that no run sees a step half done.
func TestGoroutinesShareAStoreWhileItSteps(t *testing.T) {
	store := newStore(t, adamW, twoLayers(experts)...)
	layers := load(newRuntime(t, nil, ops.ExpertMemory(0)), store)
	var workers sync.WaitGroup
	for worker := range 4 {
		m := newModel(store, layers)
		workers.Go(func() {
			for batch := range 10 {
				if err := errors.Join(m.run(t.Context(), 10*worker+batch), store.Step()); err != nil {
					t.Error(err)
				}
			}
		})
	}
	workers.Wait()
	if store.Steps() != 40 {
		t.Errorf("the store counts %d steps of 40", store.Steps())
	}
}

func TestCleanupsDuringBackwardPassesChangeNoGradient(t *testing.T) {
	trained := func(tidy bool) []float32 {
		rt := newRuntime(t, devicetest.Watch(t, devicetest.Delay(devicetest.Discrete(host.New()), 1)), ops.ExpertShare(1))
		store := newStore(t, train.SGD{Rate: 0.01}, twoLayers(8)[1])
		layer := must(rt.NewMoE(store.Layers()[0]))
		var janitor sync.WaitGroup
		var done atomic.Bool
		janitor.Go(func() {
			for tidy && !done.Load() {
				if _, err := rt.Cleanup(); err != nil {
					t.Error(err)
					return
				}
				time.Sleep(200 * time.Microsecond)
			}
		})
		defer janitor.Wait()
		defer done.Store(true)
		for range 10 {
			backward(t, layer, random(1, 100, hidden), random(2, 100, hidden))
			check(t, store.Step())
		}
		return weights(store.Layers()[0])
	}
	if !slices.Equal(trained(true), trained(false)) {
		t.Error("the weights differ")
	}
}

func TestAStepRefusesALayerThatGradientsNeverReach(t *testing.T) {
	store := newStore(t, adamW, twoLayers(experts)[0])
	g := gorgonia.NewGraph()
	head := input(g, "head", random(1, hidden, 2))
	y := must(ops.MoE(input(g, "x", random(2, 3, hidden)), load(newRuntime(t, nil), store)[0]))
	must(gorgonia.Grad(must(gorgonia.Sum(must(gorgonia.Mul(y, head)))), head))
	check(t, gorgonia.NewTapeMachine(g).RunAll())
	reference.Refused(t, store.Step(), "layer 0", "never backwards", "gorgonia.Grad")
}

type failing struct{ moe.Source }

func (failing) ReadExpert(int, moe.Part, int, []byte) error { return os.ErrPermission }

func TestNewRefusesWhatCannotTrain(t *testing.T) {
	l, dir := twoLayers(experts)[0], t.TempDir()
	invalid, unreadable := l, l
	invalid.Router.TopK, unreadable.Source = 0, failing{}
	for phrase, c := range map[string]struct {
		optimizer train.Optimizer
		layers    []moe.Layer
	}{
		"needs an optimiser":   {nil, []moe.Layer{l}},
		"at least one layer":   {adamW, nil},
		"layer 1: router":      {adamW, []moe.Layer{l, invalid}},
		"permission denied":    {adamW, []moe.Layer{unreadable}},
		"not negative":         {train.SGD{Rate: -1}, []moe.Layer{l}},
		"must be finite":       {train.AdamW{Rate: math.NaN()}, []moe.Layer{l}},
		"momentum or beta":     {train.SGD{Momentum: 1}, []moe.Layer{l}},
		"a positive float32":   {train.AdamW{Epsilon: 1e-60}, []moe.Layer{l}},
		"must be from 1 to 10": {adamW, slices.Repeat([]moe.Layer{l}, 1025)},
	} {
		_, err := train.New(dir, c.optimizer, c.layers...)
		reference.Refused(t, err, phrase)
	}
	_, err := train.New(filepath.Join(dir, "absent"), adamW, l)
	reference.Refused(t, err, "working file of", "absent")
	if left := must(os.ReadDir(dir)); len(left) > 0 {
		t.Errorf("%v was left behind", left)
	}
}

func TestBadTensorsAreRefusedAndChangeNothing(t *testing.T) {
	m, undisturbed := start(t, nil), start(t, nil)
	check(t, errors.Join(m.trainTo(t.Context(), 1), m.run(t.Context(), 1), undisturbed.trainTo(t.Context(), 2)))
	two := []float32{1, 2}
	for phrase, bad := range map[string]train.Tensor{
		"needs a name":     {Shape: []int{2}, Values: two, Grad: two},
		"up to 256 bytes":  {Name: strings.Repeat("long", 65), Shape: []int{2}, Values: two, Grad: two},
		"9 dimensions":     {Name: "b", Shape: []int{2, 1, 1, 1, 1, 1, 1, 1, 1}, Values: two, Grad: two},
		"two tensors":      m.dense()[0],
		"[3] and 2 values": {Name: "b", Shape: []int{3}, Values: two, Grad: two},
		"[-1 -2]":          {Name: "b", Shape: []int{-1, -2}, Values: two, Grad: two},
		"a gradient of 0":  {Name: "b", Shape: []int{2}, Values: two},
	} {
		reference.Refused(t, m.store.Step(append(m.dense(), bad)...), phrase)
	}
	reference.Refused(t, m.store.Step(train.Tensor{Name: "head", Shape: []int{2}, Values: two, Grad: two}), "was trained with [16 16]")
	reference.Refused(t, m.store.SetRate(math.Inf(1)), "finite")
	check(t, m.store.Step(m.dense()...))
	wantSame(t, "after the refusals", m.state(t), undisturbed.state(t))

	g := gorgonia.NewGraph()
	transposed := random(1, 2, 3)
	check(t, transposed.T())
	for _, n := range []*gorgonia.Node{input(g, "ints", dense([]int{1, 2}, 2)), input(g, "transposed", transposed)} {
		_, err := ops.Tensors(n)
		reference.Refused(t, err, n.Name(), "float32")
	}
}

func TestAClosedStoreSaysSo(t *testing.T) {
	m := start(t, nil)
	check(t, errors.Join(m.trainTo(t.Context(), 1), m.store.Close()))
	m.store.Discard()
	source := m.store.Layers()[0].Source.(moe.TrainableSource)
	for _, err := range []error{
		m.run(t.Context(), 0), m.store.Step(), m.store.Save(t.TempDir()), m.store.Restore(), m.store.SetRate(1),
		source.ReadExpert(0, moe.Up, 0, make([]byte, 4)), source.AddGradient(0, moe.Up, 0, []float32{1}),
	} {
		if !errors.Is(err, fs.ErrClosed) {
			t.Errorf("got %v, want fs.ErrClosed", err)
		}
	}
}
