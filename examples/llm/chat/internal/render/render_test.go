package render

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/testing/reference"
)

const (
	echo    = "{{ messages[0].content }}"
	endless = "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}"
)

func run(ctx context.Context, source, content string) (string, error) {
	message := Value{}.With("role", Text("user")).With("content", Text(content))
	return Render(ctx, &Request{Source: source, Variables: Value{}.With("messages", Value{Kind: List, Items: []Value{message}})})
}

func checkEcho(t *testing.T, content string) {
	t.Helper()
	if got, err := run(t.Context(), echo, content); got != content || err != nil {
		t.Errorf("%.40q came back as %.40q, %v", content, got, err)
	}
}

func TestTemplatesRunAsInPython(t *testing.T) {
	var cases []struct{ Source, Variables, Want string }
	if data, err := os.ReadFile("testdata/cases.json"); err != nil || json.Unmarshal(data, &cases) != nil || len(cases) == 0 {
		t.Fatal(len(cases), err)
	}
	for _, c := range cases {
		variables, err := Parse([]byte(c.Variables), strings.Clone)
		if err != nil {
			t.Fatal(err)
		}
		if got, err := Render(t.Context(), &Request{Source: c.Source, Now: time.Now(), Variables: variables}); got != c.Want || err != nil {
			t.Errorf("%q gave %q, %v; want %q", c.Source, got, err, c.Want)
		}
	}
}

func TestASyntaxErrorGivesItsLine(t *testing.T) {
	for _, last := range []string{"{% nonsense %}", "{{ a"} {
		_, err := run(t.Context(), "a\n{#\n#}\n{{- 'b\n'\n~ 1 -}}\n{% macro f(a,\nb\n=\n1) %}{% endmacro %}"+last, "")
		reference.Refused(t, err, "line 10")
	}
}

func TestWhatWouldComeOutWrongIsRefusedByName(t *testing.T) {
	for source, want := range map[string]string{
		"{% set form = '%02d' %}{{ form % 3 }}": "formatting a string with %",
		"{{ 'a' messages }}":                    "2 values",
		"{{ 'a' ~ 1e20 }}":                      "3 operands",
		"{{ 1 // 0 }}":                          "cannot compute 1 // 0",
		"{{ 3 ** 40 }}":                         "cannot compute 3 ** 40",
		"{{ '{:>4}'.format(1) }}":               "cannot fill in {:>4}",
		"{{ messages.split() }}":                "no methods of a string",
		"{% set a, b = [1, 2] %}":               "several names",
	} {
		_, err := run(t.Context(), source, "")
		reference.Refused(t, err, want)
	}
}

func TestOnlyAPercentSignBetweenOperandsIsARemainder(t *testing.T) {
	if got, err := run(t.Context(), "{{ '5%' }} {{ 2 + messages|length % 2 }} {% if (3 + 4) % 4 == 3 %}{{ 2 * 5 % 4 }}{% endif %}", ""); got != "5% 3 2" || err != nil {
		t.Errorf("remainders gave %q, %v", got, err)
	}
}

func TestARunawayTemplateIsAnErrorAndHarmsNoOther(t *testing.T) {
	for name, c := range map[string]struct{ source, want string }{
		"loop":      {endless, "takes over 3s"},
		"recursion": {"{% macro f(x) %}{{ f(x) }}{% endmacro %}{{ f(1) }}", "recurses"},
		"nesting":   {"{{ " + strings.Repeat("(", 8_000) + " }}", "recurses"},
		"cycle":     {"{% set n = namespace() %}{% set n.self = n %}{{ n|tojson }}", "recurses"},
		"memory":    {"{{ ('a' * 1000000000)|length }}", "runs away"}, // on a busy machine, time may run out first
		"range":     {"{{ range(10000000000)|length }}", "runs away"},
		"output":    {"{{ 'a' * 2000000 }}", "writes 2000000 bytes"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			_, err := run(t.Context(), c.source, "")
			if reference.Refused(t, err, c.want); !errors.Is(err, ErrRunaway) || strings.Contains(err.Error(), "\n") {
				t.Errorf("got %q", err)
			}
			checkEcho(t, name)
		})
	}
}

func TestCancellingStopsATemplateAtOnce(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	start := time.Now()
	if _, err := run(ctx, endless, ""); !errors.Is(err, context.DeadlineExceeded) || time.Since(start) > maxTime/2 {
		t.Errorf("got %v after %v", err, time.Since(start))
	}
	checkEcho(t, "after")
}

func TestTheLimitsGrowWithTheMessages(t *testing.T) {
	checkEcho(t, strings.Repeat("a\xff", 8<<20))
	_, err := run(t.Context(), "{{ ('a' * 500000000)|length }}", strings.Repeat("a", 2<<20))
	if text := fmt.Sprint(err); !strings.Contains(text, "over 288 MiB") && !strings.Contains(text, "over 4s") {
		t.Errorf("got %v", err)
	}
}

func TestALargeRequestIsNotHeldAgainstTheNext(t *testing.T) {
	if checkEcho(t, strings.Repeat("a", 2*maxTextBytes)); workers.idle[len(workers.idle)-1].cmd != nil {
		t.Error("its process is kept, with the memory that it took")
	}
	checkEcho(t, "after")
}

func TestGoroutinesShareAFewWorkers(t *testing.T) {
	var group sync.WaitGroup
	for i := range 32 {
		group.Go(func() {
			for j := range 20 {
				if got, err := run(t.Context(), fmt.Sprint(i, echo), fmt.Sprint(" ", j)); got != fmt.Sprint(i, j) || err != nil {
					t.Errorf("%d and %d gave %q, %v", i, j, got, err)
				}
			}
		})
	}
	if group.Wait(); len(workers.idle) > maxWorkers {
		t.Errorf("there are %d workers", len(workers.idle))
	}
}

func TestAWorkerIsKeptUntilItDiesAndThenReplaced(t *testing.T) {
	checkEcho(t, "first")
	w := workers.idle[len(workers.idle)-1]
	process := w.cmd.Process
	if checkEcho(t, "second"); w.cmd.Process != process {
		t.Error("a second process was started")
	}
	if err := process.Kill(); err != nil {
		t.Fatal(err)
	}
	if _, err := process.Wait(); err != nil {
		t.Fatal(err)
	}
	checkEcho(t, "third")
}
