package train_test

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/moe/train"
)

// lastVersion1 is version1 as the last build to write that format made it, with the losses of that
// build's next eight steps.
const lastVersion1 = "testdata/version1-last"

func TestVersion1ResumesToItsLossesAndCanBeSavedOver(t *testing.T) {
	var want, got []float32
	dir, elsewhere := copyOf(t, lastVersion1), t.TempDir()
	check(t, json.Unmarshal(must(os.ReadFile(filepath.Join(dir, "losses.json"))), &want))
	for _, hop := range [][2]string{{dir, elsewhere}, {elsewhere, dir}, {dir, dir}, {dir, elsewhere}} {
		m := resumed(t, nil, hop[0])
		for range 2 {
			check(t, m.trainTo(t.Context(), m.store.Steps()+1))
			got = append(got, m.loss.Data().(float32))
		}
		check(t, m.store.Save(hop[1], m.dense()...))
	}
	wantClose(t, "losses", got, want, 1e-6)
	wantSame(t, "config.json", must(os.ReadFile(filepath.Join(dir, "config.json"))), must(os.ReadFile(filepath.Join(elsewhere, "config.json"))))
}

func TestASaveNeverReplacesAnotherRuns(t *testing.T) {
	fresh := func() *model {
		store := newStore(t, adamW, twoLayers(3)...)
		return newModel(store, load(newRuntime(t, nil), store))
	}
	first, dir := fresh(), t.TempDir()
	check(t, first.store.Save(dir, first.dense()...))
	for _, other := range []*model{fresh(), resumed(t, nil, version1)} {
		check(t, other.trainTo(t.Context(), 3))
		for _, dir := range []string{dir, copyOf(t, lastVersion1)} {
			before := contents(dir)
			reference.Refused(t, other.store.Save(dir, other.dense()...), dir, "of another run")
			wantSame(t, "the folder", contents(dir), before)
		}
	}
	moved := resumed(t, nil, copyOf(t, dir))
	check(t, errors.Join(moved.trainTo(t.Context(), 1), moved.store.Save(dir, moved.dense()...)))
}

func TestATensorThatIsNotFiniteIsNotSaved(t *testing.T) {
	m, dir := start(t, nil), t.TempDir()
	check(t, m.store.Save(dir, m.dense()...))
	before := contents(dir)
	m.dense()[2].Values[5] = nan // as a stock solver would leave it
	wantNotFinite(t, m.store.Save(dir, m.dense()...), `tensor "head"`)
	wantSame(t, "the folder", contents(dir), before)
}

// tinySave returns a store with a tensor, and the folder that it is saved in.
func tinySave(t *testing.T) (*train.Store, train.Tensor, string) {
	store := newStore(t, train.SGD{Rate: 0.25, Momentum: 0.5, ClipNorm: 2}, must(randomExperts(1, 2, 2, 2).Layer(random(4, 2, 2), 1)))
	bias, dir := train.Tensor{Name: "bias", Shape: []int{1}, Values: []float32{1}, Grad: []float32{1}}, t.TempDir()
	check(t, errors.Join(store.Step(bias), store.Save(dir, bias)))
	return store, bias, dir
}

// eachFlip calls f with one bit of each byte of a file flipped, a byte at a time.
func eachFlip(path string, f func(at int)) {
	data := must(os.ReadFile(path))
	file := must(os.OpenFile(path, os.O_WRONLY, 0))
	defer file.Close()
	for at, b := range data {
		must(file.WriteAt([]byte{b ^ 1<<(at%3)}, int64(at)))
		f(at)
		must(file.WriteAt([]byte{b}, int64(at)))
	}
}

func TestNoFlippedBitResumes(t *testing.T) {
	_, _, dir := tinySave(t)
	eachFlip(tensorsFile(dir), func(at int) {
		if _, err := train.Resume("", dir); err == nil || errors.Is(err, fs.ErrNotExist) {
			t.Fatalf("a flip in byte %d gives %v", at, err)
		}
	})
	want := resume(t, dir).Layers()[0]
	eachFlip(filepath.Join(dir, "config.json"), func(at int) {
		if store, err := train.Resume("", dir); err == nil {
			if got := store.Layers()[0]; got.FFN != want.FFN || got.Router.TopK != want.Router.TopK || !reflect.DeepEqual(weights(got), weights(want)) {
				t.Errorf("a flip in byte %d of the configuration gives another model", at)
			}
			check(t, store.Close())
		}
	})
}

func TestDamageIsNamedByResumeAndByOpenAndCanBeSavedOver(t *testing.T) {
	store, bias, dir := tinySave(t)
	for phrase, damage := range map[string][3]string{
		`tensor "blk.0.ffn_up_exps.weight"`: {"model.safetensors", string(reference.Bytes(read(store.Layers()[0], 1, 1))), strings.Repeat("x", 16)},
		`tensor "dense.bias"`:               {"model.safetensors", string(reference.Bytes(bias.Values)), "xxxx"},
		"its header":                        {"model.safetensors", "0.25", "0.35"},
		"config.json":                       {"config.json", `"top_k": 1`, `"top_k": 2`},
	} {
		dir := copyOf(t, dir)
		edit(t, filepath.Join(dir, damage[0]), damage[1], damage[2])
		_, resumeErr := train.Resume("", dir)
		_, openErr := checkpoint.Open(dir)
		for _, err := range []error{resumeErr, openErr} {
			reference.Refused(t, err, dir, phrase+" does not match its checksum")
		}
		if damage[0] != "config.json" {
			check(t, store.Save(dir, bias))
			resume(t, dir)
		}
	}
}
