package tokenizer

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/gguf"
	"github.com/sluice/sluice/internal/reference"
)

func TestAFileOfCountlessSmallThingsIsRefusedBeforeItIsDecoded(t *testing.T) {
	sound := loadFixtures(t).file("qwen2")
	many := func(format, unit string, n int) string { return fmt.Sprintf(format, strings.Repeat(unit+",", n)+unit) }
	for want, files := range map[string]map[string]string{
		"objects":    {"tokenizer.json": many(`{"normalizer": {"normalizers": [%s]}}`, "{}", 1<<20)},
		"lists":      {"tokenizer.json": many(`{"model": {"merges": [%s]}}`, "[]", 1<<20)},
		"keys":       {"tokenizer.json": many(`{"model": {"vocab": {%s}}}`, `"":0`, 1<<20)},
		"values":     {"tokenizer.json": sound, "tokenizer_config.json": many(`{"additional_special_tokens": [%s]}`, `""`, 1<<21)},
		"end tokens": {"tokenizer.json": sound, "generation_config.json": many(`{"eos_token_id": [%s]}`, "1", maxEnds)},
	} {
		dir := writeFolder(t, files)
		if n := reference.Allocated(func() { refusal{want: want + ", over the limit"}.check(t, dir) }); n > 10<<20 {
			t.Errorf("%s: allocated %d bytes", want, n)
		}
	}
}

func TestAListOfCountlessEndsInAGGUFIsRefused(t *testing.T) {
	for n, want := range map[int]string{maxEnds + 1: "1025 end tokens, over the limit", 1<<20 + 1: "1048577 entries, over the limit"} {
		_, err := EndTokens(writeGGUF(t, gguf.Metadata{ggml + "eos_token_id": gguf.List(make([]int, n), gguf.Uint)}))
		reference.Refused(t, err, "eos_token_id", want)
	}
}

func TestAFileThatNeverEndsIsRefused(t *testing.T) {
	dir := t.TempDir()
	if err := os.Symlink("/dev/zero", filepath.Join(dir, tokenizerFile)); err != nil {
		t.Fatal(err)
	}
	refusal{want: "tokenizer.json is not a regular file"}.check(t, dir)
}
