package main

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sluice/sluice/examples/llm/engine"
	"github.com/sluice/sluice/internal/testing/needs"
	"github.com/sluice/sluice/internal/testing/reference"
)

func attempt(ctx context.Context, out io.Writer, args ...string) error {
	return run(ctx, append([]string{"-device", "cpu", "-ids", "1 2", "-n", "2"}, args...), console(strings.NewReader(""), out, io.Discard))
}

// contents returns what each file in dir holds.
func contents(dir string) map[string]string {
	files := map[string]string{}
	for _, entry := range must(os.ReadDir(dir)) {
		data, _ := os.ReadFile(filepath.Join(dir, entry.Name())) // a dangling link holds nothing
		files[entry.Name()] = string(data)
	}
	return files
}

func TestNoOutputOverwritesAFileOfTheModel(t *testing.T) {
	needs.Symlinks(t)
	dir := folder(t, "mixtral", "chat_template.jinja", rewriting, "merges.txt", "a b", "tokenizer.model", "spm", "LICENSE", "MIT")
	weights := must(os.ReadFile(reference.Path(t, "models", "mixtral", "model.gguf")))
	t.Chdir(t.TempDir())
	// In the hub's cache, each file is a link to a blob with no extension.
	if err := errors.Join(os.Rename(filepath.Join(dir, "tokenizer.json"), "blob"), os.Symlink(must(filepath.Abs("blob")), filepath.Join(dir, "tokenizer.json")),
		os.Symlink(dir, "folder"), os.Symlink("folder/special_tokens_map.json", "dangling"), os.WriteFile("weights", weights, 0o600)); err != nil {
		t.Fatal(err)
	}
	before := contents(dir)
	paths := []string{"blob", "dangling", "folder/special_tokens_map.json"}
	for name := range before {
		path, soft, hard := filepath.Join(dir, name), name+".soft", name+".hard"
		if err := errors.Join(os.Symlink(path, soft), os.Link(must(filepath.EvalSymlinks(path)), hard)); err != nil {
			t.Fatal(err)
		}
		paths = append(paths, path, soft, hard, "folder/../"+filepath.Base(dir)+"/"+name)
	}
	for i, path := range paths {
		reference.Refused(t, attempt(t.Context(), io.Discard, "-model", dir, []string{"-logits", "-trace"}[i%2], path), "refusing to overwrite "+path)
	}
	reference.Refused(t, attempt(t.Context(), io.Discard, "-model", "weights", "-logits", "./weights"), "refusing to overwrite")
	if !maps.Equal(contents(dir), before) {
		t.Error("the model has changed")
	}
	for range 2 {
		greedy(t, "-model", dir, "-n", "1", "-logits", filepath.Join(dir, "logits.bin"), "-trace", os.DevNull)
	}
}

type brokenPipe struct{}

func (brokenPipe) Write([]byte) (int, error) { return 0, io.ErrClosedPipe }

func TestOnlyARunThatSucceedsReplacesTheLastResult(t *testing.T) {
	needs.Symlinks(t)
	t.Chdir(t.TempDir())
	if err := errors.Join(os.WriteFile("logits", []byte("old"), 0o600), os.WriteFile("trace", []byte("old"), 0o600), os.Symlink("logits", "link")); err != nil {
		t.Fatal(err)
	}
	before, outputs := contents("."), []string{"-logits", "link", "-trace", "trace"}
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	for want, err := range map[string]error{
		"tpu":          attempt(t.Context(), io.Discard, append(outputs, "-device", "tpu")...),
		"closed pipe":  attempt(t.Context(), brokenPipe{}, outputs...),
		"interrupted":  attempt(cancelled, io.Discard, outputs...),
		"-trace: open": attempt(t.Context(), io.Discard, "-logits", "link", "-trace", "no/folder"),
	} {
		reference.Refused(t, err, want)
	}
	if after := contents("."); !maps.Equal(after, before) {
		t.Fatalf("the folder now holds %.20q", after)
	}
	if err := attempt(t.Context(), io.Discard, outputs...); err != nil {
		t.Fatal(err)
	}
	after := contents(".")
	if len(after) != 3 || len(after["logits"]) != 2*2048*4 || after["trace"] == "old" {
		t.Errorf("the folder now holds %.20q", after)
	}
	if link, file := must(os.Lstat("link")).Mode(), must(os.Stat("logits")).Mode(); link.Type() != fs.ModeSymlink || file != 0o600 {
		t.Errorf("the link is now %v, and its file %v", link, file)
	}
}

func TestAnInterruptWithinThePromptLeavesTheLastResult(t *testing.T) {
	t.Chdir(t.TempDir())
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	s := newSession(must(parseOptions([]string{"-device", "cpu", "-logits", "logits"}, nil)), console(nil, io.Discard, io.Discard))
	err := errors.Join(os.WriteFile("logits", []byte("old"), 0o600), s.openModel(t.Context()), s.load(ctx))
	cancel()
	must(s.continuePrompt(ctx, engine.Prompt{IDs: []int{1, 2}}))
	if s.close(&err); err != nil || !maps.Equal(contents("."), map[string]string{"logits": "old"}) {
		t.Errorf("got %v, and the files %.20q", err, contents("."))
	}
}

func TestTwoOutputsInOneFileAreRefusedAndLeaveItAlone(t *testing.T) {
	needs.Symlinks(t)
	t.Chdir(t.TempDir())
	if err := errors.Join(os.WriteFile("old", []byte("kept"), 0o600), os.Symlink("old", "link"), os.Symlink("unborn", "dangling")); err != nil {
		t.Fatal(err)
	}
	for logits, trace := range map[string]string{"old": "link", "out": "./out", "unborn": "dangling", "new.json": must(filepath.Abs("new.json"))} {
		reference.Refused(t, attempt(t.Context(), io.Discard, "-logits", logits, "-trace", trace), "name the same file")
	}
	if got := must(os.ReadFile("old")); string(got) != "kept" {
		t.Errorf("the file now holds %q", got)
	}
	succeed(t, "", "-n", "1", "-logits", "other", "-trace", "new.json")
}
