package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sluice/sluice/examples/internal/cli"
	"github.com/sluice/sluice/internal/testing/reference"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// succeed runs the program on the CPU, and returns what it printed.
func succeed(t *testing.T, input string, args ...string) (stdout, stderr string) {
	t.Helper()
	var out, errs bytes.Buffer
	if err := run(t.Context(), append([]string{"-device", "cpu"}, args...), console(strings.NewReader(input), &out, &errs)); err != nil {
		t.Fatalf("%q: %v", args, err)
	}
	return out.String(), errs.String()
}

// results runs the program with -json, which must print nothing else.
func results(t *testing.T, input string, args ...string) []result {
	t.Helper()
	stdout, stderr := succeed(t, input, append([]string{"-json"}, args...)...)
	if stderr != "" {
		t.Errorf("%q wrote to standard error: %s", args, stderr)
	}
	return parseResults(t, stdout)
}

func parseResults(t *testing.T, stdout string) (all []result) {
	t.Helper()
	for line := range strings.Lines(stdout) {
		var r result
		if err := json.Unmarshal([]byte(line), &r); err != nil {
			t.Fatalf("printed %q: %v", line, err)
		}
		all = append(all, r)
	}
	return all
}

func greedy(t *testing.T, args ...string) result {
	t.Helper()
	all := results(t, "", append([]string{"-temp", "0"}, args...)...)
	if len(all) != 1 {
		t.Fatalf("%q printed %d results", args, len(all))
	}
	return all[0]
}

// folder copies a family's Hugging Face folder, and changes it by pairs of file
// name and text. Empty text removes the file.
func folder(t *testing.T, family string, changes ...string) string {
	t.Helper()
	dir := filepath.Join(t.TempDir(), "my modèle")
	err := os.CopyFS(dir, os.DirFS(reference.Path(t, "models", family, "hf")))
	for i := 0; i < len(changes) && err == nil; i += 2 {
		path := filepath.Join(dir, changes[i])
		if changes[i+1] == "" {
			err = os.Remove(path)
		} else {
			err = os.WriteFile(path, []byte(changes[i+1]), 0o600)
		}
	}
	if err != nil {
		t.Fatal(err)
	}
	return dir
}

func idList(ids []int) string { return fmt.Sprint(ids) }

func console(in io.Reader, out, err io.Writer) cli.Console {
	return cli.Console{Program: "generate", In: in, Out: out, Err: err}
}
