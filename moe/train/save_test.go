package train_test

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"gorgonia.org/gorgonia"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/moe/train"
	"github.com/sluice/sluice/ops"
)

// version1 is a save of start's model, cut down to 3 experts, after 2 steps. It must open for ever.
const version1 = "testdata/version1"

func resumed(t *testing.T, dev device.Device, from string, opts ...ops.Option) *model {
	t.Helper()
	store := resume(t, from)
	m := newModel(store, load(newRuntime(t, dev, opts...), store))
	check(t, store.Restore(m.dense()...))
	return m
}

func open(t *testing.T, path string) *checkpoint.Checkpoint {
	t.Helper()
	ckpt, err := checkpoint.Open(path)
	check(t, err)
	t.Cleanup(func() { check(t, ckpt.Close()) })
	return ckpt
}

func copyOf(t testing.TB, dir string) string {
	t.Helper()
	to := t.TempDir()
	check(t, os.CopyFS(to, os.DirFS(dir)))
	return to
}

// contents returns the names and bytes of all a folder's files.
func contents(dir string) (all []byte) {
	for _, e := range must(os.ReadDir(dir)) {
		all = slices.Concat(all, []byte(e.Name()), must(os.ReadFile(filepath.Join(dir, e.Name()))))
	}
	return all
}

func TestResumingGivesTheBitsOfNeverStopping(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for _, o := range []train.Optimizer{adamW, train.SGD{Rate: 0.1}, train.SGD{Rate: 0.1, Momentum: 0.9, ClipNorm: 0.1}} {
			store, dir := newStore(t, o, twoLayers(3*experts)...), filepath.Join(t.TempDir(), "new", "café run")+"/"
			m := newModel(store, load(newRuntime(t, dev), store))
			check(t, errors.Join(m.trainTo(t.Context(), 3), store.SetRate(0.02), store.Save(dir, m.dense()...)))
			again := resumed(t, dev, dir, ops.ExpertMemory(0))
			check(t, errors.Join(m.trainTo(t.Context(), 6), again.trainTo(t.Context(), 6), again.store.Save(dir, again.dense()...)))
			wantSame(t, "resumed", stateIn(dir), m.state(t))
		}
	})
}

func TestAStockSolversTensorsAreSavedToo(t *testing.T) {
	trainTo := func(m *model, step int) {
		solver := gorgonia.NewVanillaSolver(gorgonia.WithLearnRate(0.1))
		for m.store.Steps() < step {
			check(t, errors.Join(m.run(t.Context(), m.store.Steps()), solver.Step(gorgonia.NodesToValueGrads(m.parameters)), m.store.Step()))
		}
	}
	m, dir := start(t, nil), t.TempDir()
	trainTo(m, 2)
	check(t, m.store.Save(dir, m.dense()...))
	again := resumed(t, nil, dir)
	trainTo(m, 4)
	trainTo(again, 4)
	wantSame(t, "resumed", again.state(t), m.state(t))
}

func TestEveryFamilysLayersSurviveASave(t *testing.T) {
	rt := newRuntime(t, nil, ops.Exact())
	for _, family := range reference.Families {
		source := open(t, reference.Path(t, "models", family, "hf"))
		var layers []moe.Layer
		for i := range source.Layers() {
			l := must(source.Layer(i))
			if l.Experts > 0 && l.Router.Weight.Data == nil {
				l.Router.Weight = must(source.Matrix(fmt.Sprintf("blk.%d.ffn_gate_inp.weight", i), l.Experts, l.Hidden))
			}
			layers = append(layers, l)
		}
		dir := t.TempDir()
		check(t, newStore(t, descend, layers...).Save(dir))
		saved, again := open(t, dir), resume(t, dir).Layers()
		for i, l := range layers {
			want := forward(t, must(rt.NewMoE(l)), 9, l.Hidden)
			wantClose(t, family+" opened", forward(t, must(rt.LoadMoE(saved, i)), 9, l.Hidden), want, 1e-5)
			wantClose(t, family+" resumed", forward(t, must(rt.NewMoE(again[i])), 9, l.Hidden), want, 1e-5)
		}
	}
}

func TestACheckpointHasTheTrainedExpertsAndRouter(t *testing.T) {
	m, dir := start(t, nil), t.TempDir()
	check(t, errors.Join(m.trainTo(t.Context(), 3), m.store.Save(dir, m.dense()...)))
	ckpt := open(t, dir)
	for i, l := range m.store.Layers() {
		wantSame(t, "experts", reference.Bytes(weights(must(ckpt.Layer(i)))), reference.Bytes(weights(l)))
		router := m.dense()[i]
		wantSame(t, "router", reference.Bytes(must(ckpt.Vector(router.Name, experts, hidden))), reference.Bytes(router.Values))
	}

	routerless := newStore(t, descend, must(randomExperts(1, 3, hidden, width).Layer(nil, topK)))
	_, err := routerless.Router(0)
	reference.Refused(t, err, "no router weight")
	dir = t.TempDir()
	check(t, routerless.Save(dir))
	if must(open(t, dir).Layer(0)).Router.Weight.Data != nil || resume(t, dir).Layers()[0].Router.Weight.Data != nil {
		t.Error("a layer gained a router")
	}
}

func TestVersion1Opens(t *testing.T) {
	store := newStore(t, adamW, twoLayers(3)...)
	m := newModel(store, load(newRuntime(t, nil), store))
	check(t, m.trainTo(t.Context(), 2))
	wantClose(t, "as a checkpoint", weights(must(open(t, version1).Layer(1))), weights(store.Layers()[1]), 1e-5)

	old := resumed(t, nil, version1)
	check(t, errors.Join(m.trainTo(t.Context(), 4), old.trainTo(t.Context(), 4)))
	wantClose(t, "experts", weights(old.store.Layers()[0]), weights(store.Layers()[0]), 1e-5)
	wantClose(t, "head", old.dense()[2].Values, m.dense()[2].Values, 1e-5)
}

func TestASaveReplacesNothingButItsPredecessor(t *testing.T) {
	hub := copyOf(t, reference.Path(t, "models", "qwen3_moe", "hf"))
	gguf, save := t.TempDir(), copyOf(t, version1)
	check(t, os.WriteFile(filepath.Join(gguf, "model.gguf"), must(os.ReadFile(reference.Path(t, "models", "qwen3_moe", "model.gguf"))), 0o644))
	link := copyOf(t, version1)
	check(t, errors.Join(os.Remove(tensorsFile(link)), os.Link(tensorsFile(save), tensorsFile(link))))
	from := func(path string) *train.Store {
		ckpt := open(t, path)
		return newStore(t, adamW, must(ckpt.Layer(0)), must(ckpt.Layer(1)))
	}
	for _, c := range []struct {
		store       *train.Store
		dir, phrase string
	}{
		{from(hub), hub, `a model of type "qwen3_moe"`},
		{from(gguf), gguf, "another model, model.gguf"},
		{from(save), link, "the checkpoint that the experts came from"},
		{newStore(t, adamW, twoLayers(4)...), save, "a save of another model"},
		{newStore(t, adamW, twoLayers(3)...), save, "the later step 2"},
	} {
		before := contents(c.dir)
		reference.Refused(t, c.store.Save(c.dir), c.dir, c.phrase)
		wantSame(t, c.phrase, contents(c.dir), before)
	}
}

func TestNoTensorIsLostOnTheWayThroughASave(t *testing.T) {
	store, dir := resume(t, version1), t.TempDir()
	m := newModel(store, load(newRuntime(t, nil), store))
	check(t, m.run(t.Context(), 2))
	reference.Refused(t, store.Step(m.dense()...), "call Restore first")
	reference.Refused(t, store.Save(dir, m.dense()...), "call Restore first")
	stranger := train.Tensor{Name: "tail", Shape: []int{1}, Values: []float32{1}}
	reference.Refused(t, store.Restore(append(m.dense(), stranger)...), `"tail" is not in a save`)
	check(t, store.Restore(m.dense()...))
	reference.Refused(t, store.Save(dir, m.dense()[:2]...), `"head" is part of this training`)

	stranger.Name, stranger.Grad = must(store.Router(0)).Name, []float32{1}
	reference.Refused(t, newStore(t, adamW, twoLayers(3)...).Step(stranger), "but the layer's has [3 16]")
}

func edit(t *testing.T, path, old, replacement string) {
	t.Helper()
	data := must(os.ReadFile(path))
	if !bytes.Contains(data, []byte(old)) {
		t.Fatalf("%s has no %q", path, old)
	}
	check(t, os.WriteFile(path, bytes.Replace(data, []byte(old), []byte(replacement), 1), 0o644))
}

func TestADamagedSaveIsRefusedByName(t *testing.T) {
	const config, tensors = "config.json", "model.safetensors"
	for _, c := range [][4]string{
		{config, `"format_version": 1`, `"format_version": 3, "layers": 5`, "use a newer one"},
		{config, `"width": 24`, `"width": 16777216`, `"blk.0.ffn_gate_exps.weight" is F32[3 24 16]`},
		{config, `"biased": true`, `"biased": false`, "has no place in the model"},
		{config, `"silu"`, `"tanh"`, "activation"},
		{config, `"top_k": 2`, `"top_k": "2"`, "top_k"},
		{config, `{`, `<html>`, "config.json"},
		{tensors, `"format_version":"1"`, `"format_version":"3"`, "use a newer one"},
		{tensors, `"format_version":"1"`, `"format_version":"2"`, "checksums"},
		{tensors, `"step":"2"`, `"step":"x"`, "not a count"},
		{tensors, `adamw`, `lions`, `"lions" is unknown`},
		{tensors, `optimizer.v.dense.head`, `optimizer.w.dense.head`, `"optimizer.v.dense.head" is missing`},
		{tensors, "\x02\x00\x00\x00\x00\x00\x00\x00", "\x02\x00\x00\x00\x00\x00\x00\x80", "negative count"},
	} {
		dir := copyOf(t, version1)
		edit(t, filepath.Join(dir, c[0]), c[1], c[2])
		_, err := train.Resume(t.TempDir(), dir)
		reference.Refused(t, err, dir, c[3])
	}

	dir := copyOf(t, version1)
	check(t, os.Truncate(tensorsFile(dir), 9000))
	_, err := train.Resume(t.TempDir(), dir)
	reference.Refused(t, err, "cut short")

	edit(t, filepath.Join(dir, config), `"format_version": 1`, `"format_version": 3`)
	check(t, os.WriteFile(tensorsFile(dir), must(os.ReadFile(tensorsFile(version1))), 0o644))
	if _, err := checkpoint.Open(dir); !errors.Is(err, checkpoint.ErrUnsupported) {
		t.Errorf("a checkpoint of a later version gives %v", err)
	}
}

func TestOnlyAnAbsentSaveDoesNotExist(t *testing.T) {
	absent := filepath.Join(t.TempDir(), "absent")
	if _, err := train.Resume(t.TempDir(), absent); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("with no save, got %v", err)
	}
	if _, err := train.Resume(absent, version1); err == nil || errors.Is(err, fs.ErrNotExist) {
		t.Errorf("with no folder for the working file, got %v", err)
	}
}

func TestAConfigurationSavedByAnEditorIsTheSame(t *testing.T) {
	dir := copyOf(t, version1)
	path := filepath.Join(dir, "config.json")
	text := strings.NewReplacer("\n", "\r\n", `"top_k"`, `"scale": null, "top_k"`).Replace(string(must(os.ReadFile(path))))
	check(t, os.WriteFile(path, []byte("\ufeff"+text), 0o644))
	m := resumed(t, nil, dir)
	check(t, m.store.Save(dir, m.dense()...))
	wantSame(t, "saved again", stateIn(dir), stateIn(version1))
	open(t, dir)
}

// fuzzFile replaces one file of a save. Whatever then resumes, or opens, must have usable layers.
func fuzzFile(f *testing.F, name string, seeds ...string) {
	dir := copyOf(f, version1)
	f.Add(must(os.ReadFile(filepath.Join(dir, name))))
	for _, seed := range seeds {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		check(t, os.WriteFile(filepath.Join(dir, name), data, 0o644))
		if store, err := train.Resume(dir, dir); err == nil {
			for _, l := range store.Layers() {
				check(t, l.Validate())
				weights(l)
			}
			check(t, errors.Join(store.Step(), store.Close()))
		}
		if ckpt, err := checkpoint.Open(dir); err == nil {
			for i := range ckpt.Layers() {
				check(t, must(ckpt.Layer(i)).Validate())
			}
			check(t, ckpt.Close())
		}
	})
}

func FuzzConfiguration(f *testing.F) {
	const head = `{"model_type":"sluice","format_version":1,"hidden_size":16,"num_hidden_layers":1,"layers":`
	fuzzFile(f, "config.json", "", "null", "[]", head+`null}`, head+`[null]}`, head+`[{},{}]}`,
		head+`[{"hidden_size":16,"num_experts":3}]}`,
		head+`[{"hidden_size":16,"num_experts":-1,"shared_expert":{"width":8,"activation":"silu"}}]}`,
		head+`[{"hidden_size":16,"num_experts":3,"shared_expert_gate":true,"expert":{"width":0},"router":{"top_k":9,"groups":7}}]}`,
		head+`[{"hidden_size":16777216,"num_experts":4096,"expert":{"width":16777216,"activation":"relu"},"router":{"top_k":1,"scoring":"sigmoid"}}]}`)
}

func FuzzTensors(f *testing.F) {
	fuzzFile(f, "model.safetensors", "", "\x02\x00\x00\x00\x00\x00\x00\x00{}", "\xff\xff\xff\xff\xff\xff\xff\x7f{}")
}
