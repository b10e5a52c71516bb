package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"golang.org/x/text/encoding/unicode"

	"github.com/sluice/sluice/internal/testing/reference"
)

// savedForms returns text, which ends in a newline, as editors and shells save it.
func savedForms(text string) []string {
	windows := strings.ReplaceAll(text, "\n", "\r\n")
	return []string{
		text, strings.TrimSuffix(text, "\n"), "\ufeff" + text, windows,
		must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(windows)),
	}
}

func TestPipedInputIsThePromptOfAModelThatHasNone(t *testing.T) {
	const prompt = "é\n\n\tfunc "
	model := []string{"-model", folder(t, "qwen3_moe"), "-n", "1"}
	want := greedy(t, append(model, "-prompt", prompt)...).PromptIDs
	for _, piped := range savedForms(prompt + "\n") {
		if got := results(t, piped, model...)[0].PromptIDs; !slices.Equal(got, want) {
			t.Errorf("%q gave %v, want %v", piped, got, want)
		}
	}
	if got := greedy(t, append(model, "-prompt", "\ufeff"+prompt)...).PromptIDs; !slices.Equal(got, want) {
		t.Errorf("-prompt with a byte order mark gave %v, want %v", got, want)
	}
	if got, want := greedy(t, model...).PromptIDs, greedy(t, append(model, "-prompt", defaultPrompt)...).PromptIDs; !slices.Equal(got, want) {
		t.Errorf("no input gave %v, want %v", got, want)
	}
}

func TestAPromptFileIsReadAsAPipeIs(t *testing.T) {
	const prompt = "é\n\n\tfunc "
	path, model := filepath.Join(t.TempDir(), "prompt"), folder(t, "qwen3_moe", "chat_template.jinja", rewriting)
	for _, mode := range []string{"-chat=false", "-chat"} {
		want := greedy(t, "-model", model, mode, "-n", "1", "-prompt", prompt).PromptIDs
		for _, saved := range savedForms(prompt + "\n") {
			if err := os.WriteFile(path, []byte(saved), 0o600); err != nil {
				t.Fatal(err)
			}
			if got := greedy(t, "-model", model, mode, "-n", "1", "-prompt-file", path).PromptIDs; !slices.Equal(got, want) {
				t.Errorf("%q with %s gave %v, want %v", saved, mode, got, want)
			}
		}
	}
	reference.Refused(t, run(t.Context(), []string{"-prompt-file", path, "-trace", path}, console(nil, io.Discard, io.Discard)), "refusing to overwrite")
	reference.Refused(t, run(t.Context(), []string{"-prompt-file", os.DevNull}, console(nil, io.Discard, io.Discard)), "is empty")
}

func TestInputInAnotherEncodingIsNamedOnce(t *testing.T) {
	path := folder(t, "qwen3_moe", "chat_template.jinja", rewriting)
	for _, mode := range []string{"-chat=false", "-chat"} {
		_, stderr := succeed(t, "tea\ncaf\xe9\nth\xe9\n", "-model", path, mode, "-n", "1", "-json")
		if !strings.Contains(stderr, "line 2 is not UTF-8") || strings.Count(stderr, "\n") != 1 {
			t.Errorf("%s reported %q", mode, stderr)
		}
	}
}

func TestInputIsReadOnlyWhereItIsThePrompt(t *testing.T) {
	path := folder(t, "qwen3_moe")
	for _, c := range []struct {
		args []string
		read bool
	}{
		{nil, false}, {[]string{"-model", path, "-prompt", "a"}, false}, {[]string{"-model", path, "-ids", "1"}, false},
		{[]string{"-model", path, "-info"}, false}, {[]string{"-model", path}, true},
	} {
		broken := errors.New("broken")
		err := run(t.Context(), append(c.args, "-device", "cpu", "-n", "1"), console(iotest.ErrReader(broken), io.Discard, io.Discard))
		if errors.Is(err, broken) != c.read || !c.read && err != nil {
			t.Errorf("%q gave %v", c.args, err)
		}
	}
}

func TestAnInterruptEndsTheWaitForAPrompt(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	never, w := io.Pipe()
	defer w.Close()
	err := run(ctx, []string{"-model", folder(t, "qwen3_moe")}, console(stalledInput{cancel, never}, io.Discard, io.Discard))
	reference.Refused(t, err, "interrupted while waiting for a prompt")
}

func TestMessagesAreTheSameHoweverTheyWereSaved(t *testing.T) {
	args := []string{"-model", folder(t, "qwen3_moe", "chat_template.jinja", rewriting), "-chat", "-n", "1", "-temp", "0"}
	want := results(t, "é\nb\n", args...)[1].PromptIDs
	for _, piped := range append(savedForms("é\nb\n"), "\ufeffé\n\ufeff\n\ufeffb\n") {
		if turns := results(t, piped, args...); len(turns) != 2 || !slices.Equal(turns[1].PromptIDs, want) {
			t.Errorf("%q gave %+v, want the prompt %v", piped, turns, want)
		}
	}
}

func TestAShortFirstLineIsNotHeldBack(t *testing.T) {
	r, w := io.Pipe()
	defer w.Close()
	go fmt.Fprintln(w, "1")
	if line, err := pipedLines(r)(); line != "1" || err != nil {
		t.Errorf("got %q, %v", line, err)
	}
}

func TestAPipedMessageThatGoesUnansweredIsAnError(t *testing.T) {
	args := []string{"-device", "cpu", "-model", folder(t, "qwen3_moe", "chat_template.jinja", rewriting), "-chat", "-temp", "0"}
	first := len(results(t, "one of many\n", append(args, "-n", "1")...)[0].PromptIDs)
	converse := func(ctx context.Context, input string, out io.Writer, room int) error {
		return run(ctx, append(args, "-ctx", fmt.Sprint(first+room)), console(strings.NewReader(input), out, io.Discard))
	}
	if err := converse(t.Context(), "one of many\n\n", io.Discard, 2); err != nil {
		t.Errorf("a last reply that fills the context gave %v", err)
	}
	reference.Refused(t, converse(t.Context(), "one of many\ntwo of many more than that\n", io.Discard, 2), "message 2 is unanswered", "context")
	reference.Refused(t, converse(t.Context(), "one of many\n", io.Discard, 0), "message 1 is unanswered", "no room for a reply")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	reference.Refused(t, converse(ctx, "one of many\ntwo\n", interrupter(cancel), 50), "message 2 is unanswered", "interrupted")
}
