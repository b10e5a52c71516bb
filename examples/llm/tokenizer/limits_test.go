package tokenizer

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/testing/reference"
)

// many writes a list of n+1 units into format.
func many(format, unit string, n int) string {
	return fmt.Sprintf(format, strings.Repeat(unit+",", n)+unit)
}

func TestEachLimitOfAFolderIsNamed(t *testing.T) {
	f := loadFixtures(t)
	sound, long := f.file("qwen2"), strings.Repeat("x", maxTokenBytes)
	var vocab []string
	for id := range maxAllBytes / maxTokenBytes {
		vocab = append(vocab, fmt.Sprintf(`"%s%d": %[2]d`, long, id))
	}
	for want, files := range map[string]map[string]string{
		"outside the limits of 0 to 393215": {tokenizerFile: `{"model": {"vocab": {"a": 393216}}}`},
		"more merges than the limit":        {tokenizerFile: many(`{"model": {"merges": [%s]}}`, `"a b"`, maxMerges)},
		": the tokens have":                 {tokenizerFile: f.file("qwen2", "model", `{"vocab": {`+strings.Join(vocab, ",")+`}}`)},
		"the added tokens have":             {tokenizerFile: f.file("qwen2", "added_tokens", many("[%s]", `{"content": "`+long+`"}`, maxAddedBytes/maxTokenBytes))},
		`"/eos_token_id": there are more`:   {tokenizerFile: sound, "generation_config.json": many(`{"eos_token_id": [%s]}`, "1", maxListed)},
		`"/chat_template": there are more`:  {tokenizerFile: sound, "tokenizer_config.json": many(`{"chat_template": [%s]}`, `""`, maxListed)},
	} {
		refusal{want: want}.check(t, writeFolder(t, files))
	}
}

// badAtTheLimits writes, in each format, as many tokens and merges as are allowed. Only the last merge is bad.
func badAtTheLimits(t testing.TB) map[string]string {
	const parts = 1000 // each of the other tokens joins two of these
	tokens, vocab := make([]string, maxTokens), map[string]int{}
	for id := range tokens {
		if tokens[id] = fmt.Sprintf("Ġ%04d", id); id >= parts {
			tokens[id] = tokens[id/parts] + tokens[id%parts]
		}
		vocab[tokens[id]] = id
	}
	merges, rng := make([]string, maxMerges), rand.New(rand.NewPCG(1, 0))
	for rank := range merges {
		id := parts + rng.IntN(maxTokens-parts)
		merges[rank] = tokens[id/parts] + " " + tokens[id%parts]
	}
	merges[maxMerges-1] = "not there"
	file := fmt.Sprintf(`{"pre_tokenizer": {"type": "ByteLevel"}, "model": {"vocab": %s, "merges": %s}}`, must(json.Marshal(vocab)), must(json.Marshal(merges)))
	return map[string]string{
		"folder": writeFolder(t, map[string]string{tokenizerFile: strings.Repeat(" ", maxTokenizerBytes-len(file)) + file}),
		"gguf": writeGGUF(t, gguf.Metadata{
			ggml + "model": gguf.String("gpt2"), ggml + "pre": gguf.String("qwen2"),
			ggml + "tokens": gguf.List(tokens, gguf.String), ggml + "merges": gguf.List(merges, gguf.String),
		}),
	}
}

func BenchmarkRefusal(b *testing.B) {
	for format, path := range badAtTheLimits(b) {
		b.Run(format, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				_, err := Open(path)
				reference.Refused(b, err, `"not" and "there"`)
			}
		})
	}
}

func TestAListOfCountlessEndsInAGGUFIsRefused(t *testing.T) {
	for n, want := range map[int]string{maxListed + 1: "1025 end tokens, over the limit", 1<<20 + 1: "1048577 entries, over the limit"} {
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
