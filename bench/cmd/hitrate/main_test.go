package main

import (
	"errors"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestTheDefaultPolicyBeatsItsPlainFormOnRealTraces(t *testing.T) {
	// plain is the longest expected wait from rates of use alone. It and lru were computed apart
	// from this code.
	for name, want := range map[string]struct{ shares, lru, plain []float64 }{
		"qwen3-30b-a3b-short": {[]float64{12.5, 25}, []float64{60.4, 82.0}, []float64{63.7, 81.5}},
		"olmoe-1b-7b":         {[]float64{25, 50}, []float64{54.2, 81.8}, []float64{61.2, 84.8}},
		"gpt-oss-120b":        {[]float64{12.5, 25}, []float64{76.5, 88.0}, []float64{78.3, 88.2}},
		"mixtral-8x7b":        {[]float64{12.5, 50}, []float64{0, 53.7}, []float64{18.7, 61.7}},
	} {
		t.Run(name, func(t *testing.T) {
			if testing.Short() && name == "mixtral-8x7b" {
				t.Skip("a long trace")
			}
			_, budgets, err := replayFile("../../../../shared/traces/"+name+".trace.gz", want.shares)
			if errors.Is(err, fs.ErrNotExist) {
				t.Skip("the trace is not here")
			} else if err != nil {
				t.Fatal(err)
			}
			for i, b := range budgets {
				got, lru := b.standard.hitRate(), b.lru.hitRate()
				t.Logf("%g%% cached: %.2f%% hits, and %.2f%% with LRU", b.share, got, lru)
				if !(got >= want.plain[i]) || !(math.Abs(lru-want.lru[i]) <= 0.3) {
					t.Errorf("want at least %g%%, and %g%% with LRU", want.plain[i], want.lru[i])
				}
			}
		})
	}
}

func traceFile(t *testing.T, tokens string) string {
	path := filepath.Join(t.TempDir(), "trace")
	if err := os.WriteFile(path, []byte("# model=m layers=2 experts=4 topk=2\n"+tokens), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestTheTableGivesHitsAndBytesAtEachBudget(t *testing.T) {
	var out strings.Builder
	if err := run(&out, traceFile(t, strings.Repeat("0 1 2 3\n", 10)), "1, 50%", "1MiB"); err != nil {
		t.Fatal(err)
	}
	got := strings.Join(strings.Fields(out.String()), " ")
	for _, want := range []string{"10 tokens", "1% 1 0.0% 0.0% 4.0 1.0 MiB 4.2 MB", "50% 4 90.0% 90.0% 0.4 4.0 MiB 419 kB"} {
		if !strings.Contains(got, want) {
			t.Errorf("no %q in\n%s", want, &out)
		}
	}
}

func TestBadInputIsNamed(t *testing.T) {
	good := traceFile(t, "0 1 2 3\n")
	for want, args := range map[string][3]string{
		`"150"`:     {good, "25,150", "0"},
		`"NaN"`:     {good, "NaN", "0"},
		`"big"`:     {good, "25", "big"},
		"absent":    {good + "absent", "25", "0"},
		"no tokens": {traceFile(t, ""), "25", "0"},
		"line 2":    {traceFile(t, "0 1 2 9\n"), "25", "0"},
	} {
		if err := run(new(strings.Builder), args[0], args[1], args[2]); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %s", err, want)
		}
	}
}
