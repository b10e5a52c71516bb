package noughts

import (
	"bytes"
	"context"
	"io"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestTheGameIsSolvedAndHeldOutPositionsAreUnseen(t *testing.T) {
	training, heldOut := positions()
	outcome := map[board]int{}
	for _, p := range append(heldOut[:len(heldOut):len(heldOut)], training...) {
		outcome[p.board] = p.outcome
	}
	if n := len(training) + len(heldOut); n != 4520 || len(outcome) != n {
		t.Errorf("there are %d positions, %d of them distinct, and the game has 4520", n, len(outcome))
	}
	for b, want := range map[board]int{{}: drawn, {mine: 0o020, theirs: 0o002}: won, {mine: 0o042, theirs: 0o031}: lost} {
		if outcome[b] != want {
			t.Errorf("%03o has outcome %d, want %d", b, outcome[b], want)
		}
	}
}

func TestItLearns(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes some seconds")
	}
	var out strings.Builder
	check(t, Run(t.Context(), Options{Steps: 200, Resident: 0.25}, &out))
	match := regexp.MustCompile(`step  200  loss 0\.\d+  held-out accuracy (\d+)`).FindStringSubmatch(out.String())
	if match == nil {
		t.Fatalf("it printed:\n%s", &out)
	}
	if accuracy, _ := strconv.Atoi(match[1]); accuracy < 72 { // always answering "won" gets 63%
		t.Errorf("it printed:\n%s", &out)
	}
}

func TestAnInterruptedRunResumesToTheSameBits(t *testing.T) {
	broken, whole := t.TempDir(), t.TempDir()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	check(t, Run(ctx, Options{Steps: 1000, Save: broken}, onWrite(func(string) { cancel() })))
	check(t, Run(t.Context(), Options{Steps: 4, Resident: 1, Resume: broken, Save: whole}, io.Discard))
	check(t, Run(t.Context(), Options{Steps: 2, Resident: 0.25, Resume: broken, Save: broken}, io.Discard))
	check(t, Run(t.Context(), Options{Steps: 4, Resident: 0.25, Resume: broken, Save: broken}, io.Discard))

	got, err := os.ReadFile(filepath.Join(broken, "model.safetensors"))
	check(t, err)
	want, err := os.ReadFile(filepath.Join(whole, "model.safetensors"))
	if check(t, err); !bytes.Equal(got, want) {
		t.Error("the saves differ")
	}
	ckpt, err := checkpoint.Open(whole)
	check(t, err)
	check(t, ckpt.Close())
	reference.Refused(t, Run(t.Context(), Options{Steps: 4, Save: whole}, io.Discard), "the later step 4")
}

// onWrite calls a function for each line that is printed.
type onWrite func(line string)

func (f onWrite) Write(line []byte) (int, error) {
	f(string(line))
	return len(line), nil
}

func TestARefusedBatchIsSkippedAndADivergedModelIsNotSaved(t *testing.T) {
	store, err := newStore("")
	check(t, err)
	defer store.Close()
	rt, err := ops.NewRuntime(ops.DeviceName("cpu"))
	check(t, err)
	defer rt.Close()
	tr := &trainer{Options: Options{Steps: 2, Save: t.TempDir()}, out: io.Discard, store: store}
	check(t, tr.prepare(rt))
	head := tr.learner.parameters[len(tr.learner.parameters)-1].Value().Data().([]float32)

	sound, skipped := head[0], 0
	head[0], tr.out = 1e30, onWrite(func(string) { head[0], skipped = sound, skipped+1 })
	if check(t, tr.step(t.Context())); skipped != 1 || store.Steps() != 1 {
		t.Errorf("%d batches were skipped for %d steps", skipped, store.Steps())
	}

	head[0], tr.out = math.MaxFloat32, io.Discard
	reference.Refused(t, tr.step(t.Context()), "diverged", "5 batches")
	reference.Refused(t, tr.loop(t.Context()), "diverged", "scores")
	if saved, err := os.ReadDir(tr.Save); err != nil || len(saved) > 0 {
		t.Errorf("%v was saved (%v)", saved, err)
	}
}

func TestBadOptionsGiveOneLine(t *testing.T) {
	for phrase, o := range map[string]Options{
		"-steps":            {Steps: -1},
		"-clip":             {Clip: -1},
		"from 0 to 1":       {Resident: 25},
		"unknown device":    {Device: "tpu"},
		"config.json":       {Resume: t.TempDir()},
		"another program's": {Resume: filepath.Join(reference.Root(t), "moe", "train", "testdata", "version1")},
	} {
		reference.Refused(t, Run(t.Context(), o, io.Discard), phrase)
	}
}
