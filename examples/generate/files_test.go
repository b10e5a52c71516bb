package main

import (
	"bytes"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/sluice/sluice/internal/testing/reference"
)

// editable lists the files of a sharded model that people open in an editor.
var editable = []string{"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors.index.json"}

// resave copies Mixtral's folder, to a path with a space and an accent, and edits the given files.
func resave(t *testing.T, edit func(string) string, names ...string) string {
	t.Helper()
	var changes []string
	for _, name := range names {
		changes = append(changes, name, edit(string(must(os.ReadFile(reference.Path(t, "models", "mixtral", "hf", name))))))
	}
	return folder(t, "mixtral", changes...)
}

func sortKeys(text string) string {
	var object map[string]any
	if err := json.Unmarshal([]byte(text), &object); err != nil {
		panic(err)
	}
	return string(must(json.Marshal(object)))
}

func TestFilesSavedAnotherWayGiveTheSameModel(t *testing.T) {
	outcome := func(path string) (ids []int, logits []byte) {
		file := filepath.Join(t.TempDir(), "logits")
		r := greedy(t, "-model", path, "-prompt", "Voilà, 12 <|endoftext|>", "-n", "4", "-logits", file)
		return append(r.PromptIDs, r.IDs...), must(os.ReadFile(file))
	}
	wantIDs, wantLogits := outcome(reference.Path(t, "models", "mixtral", "hf"))
	integer := regexp.MustCompile(`(?m)(": \d+)(,?)$`)
	for name, edit := range map[string]func(string) string{
		"a BOM": func(s string) string { return "\ufeff" + s },
		"UTF-16": func(s string) string {
			return must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(s))
		},
		"CRLF":        func(s string) string { return strings.ReplaceAll(s, "\n", "\r\n") },
		"sorted keys": sortKeys,
		"nulls": func(s string) string {
			return `{"rope_scaling": null, "chat_template": null, "unk_token": null,` + s[1:]
		},
		"exponents": func(s string) string {
			return integer.ReplaceAllString(strings.ReplaceAll(s, "1000000.0", "1e6"), "${1}e0$2")
		},
	} {
		if ids, logits := outcome(resave(t, edit, editable...) + "/"); !slices.Equal(ids, wantIDs) || !bytes.Equal(logits, wantLogits) {
			t.Errorf("with %s the ids are %v, not %v, or the logits differ", name, ids, wantIDs)
		}
	}
}

func TestASpoiltFileIsNamedWithItsFault(t *testing.T) {
	for _, name := range editable {
		for fault, text := range map[string]string{
			"is not valid JSON at line 3": "{\n  \"a\": 1\n  \"b\": 2\n}",
			"is a Git LFS pointer":        "version https://git-lfs.github.com/spec/v1\nsize 11422654\n",
			"is an HTML page":             "<!DOCTYPE html>",
		} {
			args := []string{"-device", "cpu", "-model", folder(t, "mixtral", name, text)}
			reference.Refused(t, run(t.Context(), args, console(strings.NewReader(""), io.Discard, io.Discard)), name+" "+fault)
		}
	}
}
