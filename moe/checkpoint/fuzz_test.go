package checkpoint_test

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"testing"

	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/checkpoint"
)

// readsIfItOpens requires that whatever opens has valid layers, whose last expert can be read. It
// reports whether the checkpoint opened.
func readsIfItOpens(t *testing.T, path string) bool {
	c, err := checkpoint.Open(path)
	if err != nil {
		return false
	}
	defer c.Close()
	if d, err := c.Decoder(); err == nil && len(d.Attention.Windows) != c.Layers() {
		t.Errorf("there are %d windows for %d layers", len(d.Attention.Windows), c.Layers())
	}
	for i := range c.Layers() {
		l := layer(t, c, i)
		check(t, l.Validate())
		for part := moe.Gate; part < moe.Parts && l.Experts > 0; part++ {
			check(t, l.Source.ReadExpert(l.Experts-1, part, 0, make([]byte, l.FFN.Size(l.Hidden, part))))
		}
	}
	return true
}

// Fuzzing bytes seldom makes a number that is well formed and absurd, so this tries each in turn.
func TestNoValueOfAnySettingCausesAPanic(t *testing.T) {
	number := regexp.MustCompile(`"(\w+)": ([0-9][0-9.e+-]*)`)
	// Layers open at any value of the first two, and of these values only at 1 of the third.
	opens := map[string]bool{"initializer_range": true, "rms_norm_eps": true, "num_experts_per_tok": false}
	for _, family := range reference.Families {
		dir := copyHub(t, family)
		path := filepath.Join(dir, "config.json")
		text, err := os.ReadFile(path)
		check(t, err)
		for _, at := range number.FindAllSubmatchIndex(text, -1) {
			key := string(text[at[2]:at[3]])
			for _, value := range []string{"0", "1", "-1", "16777216", "1e300", "1e-300", "NaN", "null", "[]"} {
				check(t, os.WriteFile(path, slices.Concat(text[:at[4]], []byte(value), text[at[5]:]), 0o644))
				got := readsIfItOpens(t, dir)
				tabled := family == "deepseek_v4" && key == "num_experts_per_tok" // its table of experts fixes that
				if want, known := opens[key]; known && value != "null" && got != (want || value == "1" && !tabled) {
					t.Errorf("%s with %s = %s: opened is %v", family, key, value, got)
				}
			}
		}
	}
}

// fuzzHubFile replaces one file of each family's folder that has it.
func fuzzHubFile(f *testing.F, name string) {
	var dirs []string
	for _, family := range reference.Families {
		source := reference.Path(f, "models", family, "hf")
		seed, err := os.ReadFile(filepath.Join(source, name))
		if err != nil {
			continue
		}
		f.Add(uint8(len(dirs)), seed)
		dirs = append(dirs, f.TempDir())
		check(f, os.CopyFS(dirs[len(dirs)-1], os.DirFS(source)))
	}
	f.Add(uint8(0), []byte("null"))
	f.Fuzz(func(t *testing.T, family uint8, text []byte) {
		dir := dirs[int(family)%len(dirs)]
		check(t, os.WriteFile(filepath.Join(dir, name), text, 0o644))
		readsIfItOpens(t, dir)
	})
}

func FuzzConfig(f *testing.F) { fuzzHubFile(f, "config.json") }

func FuzzIndex(f *testing.F) { fuzzHubFile(f, "model.safetensors.index.json") }

// FuzzGGUF varies a header, and leaves the data after it as zeros.
func FuzzGGUF(f *testing.F) {
	for _, family := range reference.Families {
		m := variant.GGUF(f, family)
		for _, key := range []string{"tokens", "token_type", "merges"} {
			delete(m.Metadata, "tokenizer.ggml."+key)
		}
		path := m.Save()
		file, err := os.ReadFile(path)
		check(f, err)
		h, err := gguf.ReadFile(path)
		check(f, err)
		f.Add(file[:h.Tensors[0].Offset])
	}
	path := filepath.Join(f.TempDir(), "model.gguf")
	f.Fuzz(func(t *testing.T, header []byte) {
		check(t, os.WriteFile(path, header, 0o644))
		check(t, os.Truncate(path, 1<<20))
		readsIfItOpens(t, path)
	})
}
