package main

import (
	"bytes"
	"context"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe/checkpoint"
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
	check(t, run(t.Context(), options{steps: 200, resident: 0.25}, &out))
	match := regexp.MustCompile(`step  200  loss 0\.\d+  held-out accuracy (\d+)`).FindStringSubmatch(out.String())
	if match == nil {
		t.Fatalf("it printed:\n%s", &out)
	}
	if accuracy, _ := strconv.Atoi(match[1]); accuracy < 72 { // always answering "won" gets 63%
		t.Errorf("it printed:\n%s", &out)
	}
}

// interrupter cancels a context at the first report.
type interrupter context.CancelFunc

func (cancel interrupter) Write(line []byte) (int, error) {
	if bytes.HasPrefix(line, []byte("step")) {
		cancel()
	}
	return len(line), nil
}

func TestAnInterruptedRunResumesToTheSameBits(t *testing.T) {
	broken, whole := t.TempDir(), t.TempDir()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	check(t, run(ctx, options{steps: 1000, save: broken}, interrupter(cancel)))
	check(t, run(t.Context(), options{steps: 4, resident: 0.25, resume: broken, save: broken}, io.Discard))
	check(t, run(t.Context(), options{steps: 4, resident: 1, save: whole}, io.Discard))

	got, err := os.ReadFile(filepath.Join(broken, "model.safetensors"))
	check(t, err)
	want, err := os.ReadFile(filepath.Join(whole, "model.safetensors"))
	if check(t, err); !bytes.Equal(got, want) {
		t.Error("the saves differ")
	}
	ckpt, err := checkpoint.Open(whole)
	check(t, err)
	check(t, ckpt.Close())
	reference.Refused(t, run(t.Context(), options{steps: 4, save: whole}, io.Discard), "the later step 4")
}

func TestBadOptionsGiveOneLine(t *testing.T) {
	for phrase, o := range map[string]options{
		"-steps":            {steps: -1},
		"from 0 to 1":       {resident: 25},
		"unknown device":    {device: "tpu"},
		"no such file":      {resume: t.TempDir()},
		"another program's": {resume: filepath.Join(reference.Root(t), "moe", "train", "testdata", "version1")},
	} {
		reference.Refused(t, run(t.Context(), o, io.Discard), phrase)
	}
}
