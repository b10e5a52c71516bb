package replay_test

import (
	"bytes"
	"cmp"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/bench/internal/replay"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/format/trace"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

var tiny = replay.Shape{Hidden: 512, Width: 256, Vocabulary: 600, Heads: 4, KVHeads: 1, HeadDim: 64}

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := cmp.Or(errs...); err != nil {
		t.Fatal(err)
	}
}

func randomTrace(t *testing.T, h trace.Header, tokens int) []byte {
	var out bytes.Buffer
	w, rng := trace.NewWriter(&out, h), rand.New(rand.NewPCG(1, 2))
	for range tokens {
		var ids []int32
		for range h.Layers {
			for _, expert := range rng.Perm(h.Experts)[:h.TopK] {
				ids = append(ids, int32(expert))
			}
		}
		check(t, w.Token(ids))
	}
	check(t, w.Close())
	return out.Bytes()
}

// decode decodes greedily from id 0, and returns the ids that came and the experts that they chose.
func decode(t *testing.T, path string, tokens int) ([]int, replay.Routing) {
	ckpt, err := checkpoint.Open(path)
	check(t, err)
	defer ckpt.Close()
	var recorded bytes.Buffer
	rt, err := ops.NewRuntime(ops.TraceTo(&recorded, "replay"))
	check(t, err)
	defer rt.Close()
	model, err := llm.Load(rt, ckpt, llm.Options{})
	check(t, err)
	seq, err := model.NewSequence()
	check(t, err)
	ids := []int{0}
	for i := range tokens {
		logits, err := seq.Append(t.Context(), ids[i:])
		check(t, err)
		ids = append(ids, slices.Index(logits, slices.Max(logits)))
	}
	check(t, seq.Close(), rt.Close())
	routing, err := replay.ReadRouting(&recorded, tokens)
	check(t, err)
	return ids, routing
}

func TestGreedyDecodingRoutesAsTheTraceSaysAndThenStartsAgain(t *testing.T) {
	for _, c := range []struct {
		trace.Header
		tokens int
	}{
		{trace.Header{Model: "longer-than-hidden", Layers: 1, Experts: 8, TopK: 2}, 600},
		{trace.Header{Model: "deep", Layers: 12, Experts: 12, TopK: 8}, 10},
		{trace.Header{Model: "one-token", Layers: 1, Experts: 2, TopK: 1}, 1},
	} {
		t.Run(c.Model, func(t *testing.T) {
			data, path := randomTrace(t, c.Header, c.tokens), filepath.Join(t.TempDir(), "replay.gguf")
			check(t, replay.Create(path, bytes.NewReader(data), tiny))
			want, err := replay.ReadRouting(bytes.NewReader(data), c.tokens)
			check(t, err)
			period := min(c.tokens, tiny.Hidden)
			ids, got := decode(t, path, period+3)
			for i, id := range ids[:period+3] {
				if id != i%period {
					t.Fatalf("token %d is id %d, not %d", i, id, i%period)
				}
				for layer := range c.Layers {
					if got, want := got.Chosen(i, layer), want.Chosen(id, layer); !slices.Equal(got, want) {
						t.Fatalf("token %d chose %v in layer %d, not %v", i, got, layer, want)
					}
				}
			}
		})
	}
}

func TestARefusalSaysWhyAndLeavesNoFile(t *testing.T) {
	const header = "# model=m layers=1 experts=2 topk=1\n"
	for _, c := range []struct {
		trace string
		width int
		want  string
	}{
		{header + "0\n", 1000, "multiple of 256"},
		{header + "0\n", 0, "multiple of 256"},
		{header, 256, "no tokens"},
		{header + "0\n2\n", 256, "line 3"},
	} {
		path, shape := filepath.Join(t.TempDir(), "replay.gguf"), tiny
		shape.Width = c.width
		if err := replay.Create(path, strings.NewReader(c.trace), shape); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want an error about %q", err, c.want)
		}
		if _, err := os.Stat(path); err == nil {
			t.Errorf("the error about %q left a file", c.want)
		}
	}
}

func TestAFileIsNeverOverwritten(t *testing.T) {
	path := filepath.Join(t.TempDir(), "trained.gguf")
	check(t, os.WriteFile(path, []byte("weights"), 0o600))
	data := randomTrace(t, trace.Header{Layers: 1, Experts: 2, TopK: 1}, 1)
	err := replay.Create(path, bytes.NewReader(data), tiny)
	if kept, _ := os.ReadFile(path); !os.IsExist(err) || string(kept) != "weights" {
		t.Errorf("got %v, and the file holds %.20q", err, kept)
	}
}
