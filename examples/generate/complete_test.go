package main

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/testing/reference"
)

func TestWithNoArgumentsItStreamsReportsAndLeavesNothing(t *testing.T) {
	temp := t.TempDir()
	t.Setenv("TMPDIR", temp)
	stdout, stderr := succeed(t, "", "-n", "12")
	r := results(t, "", "-n", "12")[0]
	if want := defaultPrompt + r.Text; len(r.IDs) != 12 || strings.TrimSuffix(stdout, "\n") != strings.TrimSuffix(want, "\n") {
		t.Errorf("streamed %q, and gave %v, %q as JSON", stdout, r.IDs, r.Text)
	}
	for _, want := range []string{"device", "tok/s", "hit rate", "moved", "memory"} {
		if !strings.Contains(stderr, want) {
			t.Errorf("the report lacks %q:\n%s", want, stderr)
		}
	}
	all := greedy(t, "-n", "12", "-expert-memory", "100%").Stats
	if r.Stats.Misses == 0 || all.Misses != 0 || r.Stats.ArenaBytes > all.ArenaBytes*3/10 {
		t.Errorf("by default %+v, and with all resident %+v", r.Stats, all)
	}
	if left := must(os.ReadDir(temp)); len(left) > 0 {
		t.Errorf("left %v behind", left)
	}
}

func TestGreedyTextMatchesTheReference(t *testing.T) {
	var cases []struct {
		Prompt    string
		PromptIDs []int `json:"prompt_ids"`
		IDs       []int
		Margins   []float64
	}
	if err := json.Unmarshal(must(os.ReadFile(reference.Path(t, "models", "gopher-moe", "greedy.json"))), &cases); err != nil {
		t.Fatal(err)
	}
	for _, c := range cases {
		want := c.IDs
		if tie := slices.IndexFunc(c.Margins, func(m float64) bool { return m < 0.3 }); tie >= 0 {
			want = want[:tie]
		}
		r := greedy(t, "-prompt", c.Prompt, "-n", fmt.Sprint(len(want)))
		if !slices.Equal(r.PromptIDs, c.PromptIDs) || !slices.Equal(r.IDs, want) {
			t.Errorf("%q: got %v then %v, want %v then %v", c.Prompt, r.PromptIDs, r.IDs, c.PromptIDs, want)
		}
	}
}

func TestJSONHasTheKeysThatScriptsRelyOn(t *testing.T) {
	stdout, _ := succeed(t, "", "-json", "-n", "3")
	var top, stats map[string]json.RawMessage
	if err := json.Unmarshal([]byte(stdout), &top); err != nil || json.Unmarshal(top["stats"], &stats) != nil {
		t.Fatalf("%q: %v", stdout, err)
	}
	for keys, object := range map[string]map[string]json.RawMessage{
		"prompt_ids ids text prefill_tok_s decode_tok_s load_s first_token_s": top,
		"hits misses bytes_loaded arena_bytes":                                stats,
	} {
		for key := range strings.FieldsSeq(keys) {
			if value := string(object[key]); value == "" || value == "0" || value == "null" {
				t.Errorf("%s is %q", key, value)
			}
		}
	}
}

func TestTheSeedDecidesTheText(t *testing.T) {
	with := func(seed string) string { return results(t, "", "-temp", "1.5", "-n", "16", "-seed", seed)[0].Text }
	if first := with("1"); first != with("1") || first == with("2") {
		t.Errorf("seed 1 gave %q and %q, seed 2 %q", first, with("1"), with("2"))
	}
}

func TestLogitsOfEveryPromptPositionAreWritten(t *testing.T) {
	expected, path := reference.Expected(t, "qwen3_moe"), filepath.Join(t.TempDir(), "logits")
	ids, want := expected.Ints("ids"), expected.Floats("logits")
	r := greedy(t, "-model", reference.Path(t, "models", "qwen3_moe", "model.gguf"), "-ids", idList(ids), "-n", "0", "-exact", "-logits", path)
	data := must(os.ReadFile(path))
	got := make([]float32, len(data)/4)
	must(binary.Decode(data, binary.LittleEndian, got))
	if _, worst := reference.RowErrors(got, want, len(want)/len(ids)); !(worst <= 1e-3) || len(r.IDs) != 0 {
		t.Errorf("the worst row is off by %v, and %v were generated", worst, r.IDs)
	}
}

func TestATraceHasALineForEachTokenRead(t *testing.T) {
	path := filepath.Join(t.TempDir(), "trace.gz")
	greedy(t, "-ids", "1 2 3", "-n", "5", "-trace", path, "-direct-io")
	text := must(io.ReadAll(must(gzip.NewReader(bytes.NewReader(must(os.ReadFile(path)))))))
	lines := strings.Split(strings.TrimSpace(string(text)), "\n")
	if len(lines) != 1+3+4 || !strings.HasSuffix(lines[0], "layers=4 experts=12 topk=2") {
		t.Errorf("the trace is:\n%s", text)
	}
}

func TestItStopsAtAnyEndTokenWithOrWithoutATokenizer(t *testing.T) {
	free := greedy(t, "-model", folder(t, "qwen3_moe"), "-ids", "1 2 3", "-n", "6")
	end := slices.Index(free.IDs, free.IDs[3])
	ends := fmt.Sprintf(`{"eos_token_id": [319, %d]}`, free.IDs[end])
	before := greedy(t, "-model", folder(t, "qwen3_moe"), "-ids", "1 2 3", "-n", fmt.Sprint(end))
	for tokenizerJSON, text := range map[string]string{
		string(must(os.ReadFile(reference.Path(t, "models", "qwen3_moe", "hf", "tokenizer.json")))): before.Text,
		`{"model": {"type": "Unigram"}}`: "",
		"":                               "",
	} {
		r := greedy(t, "-model", folder(t, "qwen3_moe", "generation_config.json", ends, "tokenizer.json", tokenizerJSON), "-ids", "1 2 3", "-n", "6")
		if !slices.Equal(r.IDs, free.IDs[:end+1]) || r.Stop != "end" || r.Text != text {
			t.Errorf("with %.30q: got %v, %q, stopped by %s; want %v, %q", tokenizerJSON, r.IDs, r.Text, r.Stop, free.IDs[:end+1], text)
		}
	}
}

func TestWithoutATokenizerItPrintsIDsAndSaysWhy(t *testing.T) {
	args := []string{"-model", folder(t, "qwen3_moe", "tokenizer.json", ""), "-ids", "1 2 3", "-n", "4", "-temp", "0"}
	stdout, stderr := succeed(t, "", args...)
	if want := idList(greedy(t, args...).IDs); fmt.Sprint(strings.Fields(stdout)) != want || !strings.Contains(stderr, "tokenizer.json") {
		t.Errorf("printed %q, want %s; reported:\n%s", stdout, want, stderr)
	}
}

func TestItStopsWhenTheContextIsFull(t *testing.T) {
	if r := greedy(t, "-ids", "1 2 3", "-ctx", "8", "-n", "-1"); len(r.IDs) != 5 || r.Stop != "context" {
		t.Errorf("got %v, stopped by %s", r.IDs, r.Stop)
	}
}

func TestItStopsBeforeAStopString(t *testing.T) {
	free := greedy(t, "-n", "12").Text
	stop := free[len(free)-6 : len(free)-2]
	if r := greedy(t, "-stop", "never", "-stop", stop); r.Text != strings.Split(free, stop)[0] || r.Stop != "stop" {
		t.Errorf("%q of %q left %q, stopped by %s", stop, free, r.Text, r.Stop)
	}
}

// An interrupter is an output that cancels the run when it is first written to.
type interrupter context.CancelFunc

func (cancel interrupter) Write(p []byte) (int, error) {
	cancel()
	return len(p), nil
}

func TestAnInterruptStopsCleanlyAndStillReports(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var stderr bytes.Buffer
	err := run(ctx, []string{"-device", "cpu", "-prompt", "func", "-temp", "0"}, console(nil, interrupter(cancel), &stderr))
	if report := stderr.String(); err != nil || !strings.Contains(report, "decode   1 tokens") || !strings.Contains(report, "interrupted") {
		t.Errorf("got %v, and the report:\n%s", err, report)
	}
}

func TestInfoPredictsTheArena(t *testing.T) {
	stdout, _ := succeed(t, "", "-info")
	for _, want := range []string{"qwen3_moe", "12 in each of 4 layers, top-2", "Q4_K", "KV cache", "smallest budget"} {
		if !strings.Contains(stdout, want) {
			t.Errorf("-info lacks %q:\n%s", want, stdout)
		}
	}
	var m summary
	if stdout, _ = succeed(t, "", "-info", "-json"); json.Unmarshal([]byte(stdout), &m) != nil {
		t.Fatalf("printed %q", stdout)
	}
	quarter, least := greedy(t, "-n", "4"), greedy(t, "-n", "4", "-expert-memory", fmt.Sprint(m.SlotBytes))
	unused := m.ArenaBytes - quarter.Stats.ArenaBytes // the arena holds whole slots
	if unused < 0 || unused >= m.SlotBytes || least.Stats.ArenaBytes != m.SlotBytes || !slices.Equal(least.IDs, quarter.IDs) {
		t.Errorf("planned %+v, but had arenas of %d and %d", m, quarter.Stats.ArenaBytes, least.Stats.ArenaBytes)
	}
}
