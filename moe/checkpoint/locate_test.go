package checkpoint_test

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/testing/needs"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
)

// A download holds the contents of files by their names.
type download map[string][]byte

// filesOf returns the files of a folder, named as if they were in the given one.
func filesOf(t *testing.T, dir, in string) download {
	entries, err := os.ReadDir(dir)
	check(t, err)
	d := download{}
	for _, e := range entries {
		d[filepath.Join(in, e.Name())] = contents(t, filepath.Join(dir, e.Name()))
	}
	return d
}

func (d download) save(t *testing.T) string {
	dir := t.TempDir()
	for name, data := range d {
		put(t, filepath.Join(dir, name), data)
	}
	return dir
}

// cache adds the files to a repository of the hub's cache, as links to blobs, and returns their snapshot.
func (d download) cache(t *testing.T, repository, revision string) string {
	snapshot := filepath.Join(repository, "snapshots", revision)
	for name, data := range d {
		link, blob := filepath.Join(snapshot, name), filepath.Join(repository, "blobs", fmt.Sprint(crc32.ChecksumIEEE(data)))
		put(t, blob, data)
		check(t, os.MkdirAll(filepath.Dir(link), 0o755))
		target, err := filepath.Rel(filepath.Dir(link), blob)
		check(t, err)
		needs.Symlinks(t)
		check(t, os.Symlink(target, link))
	}
	return snapshot
}

func ggufOf(t *testing.T, family string) []byte {
	return contents(t, reference.Path(t, "models", family, "model.gguf"))
}

var older, newer = strings.Repeat("a", 40), strings.Repeat("b", 40)

func TestAModelIsFoundInASubfolder(t *testing.T) {
	split := filesOf(t, filepath.Dir(variant.GGUF(t, "olmoe").SaveSplit(3)[0]), "Q4_K_M")
	split["config.json"], split["README.md"] = []byte("{}"), nil
	for _, d := range []download{
		split, {"gguf/Q8_0/a.gguf": ggufOf(t, "olmoe")}, filesOf(t, reference.Path(t, "models", "olmoe", "hf"), "checkpoint-500"),
		{"a.gguf": ggufOf(t, "olmoe"), "old/b.gguf": ggufOf(t, "mixtral")},
	} {
		sameLayers(t, d.save(t), "olmoe")
	}
	split["Q8_0/a.gguf"] = ggufOf(t, "olmoe")
	maps.Copy(split, filesOf(t, reference.Path(t, "models", "olmoe", "hf"), "BF16"))
	refused(t, split.save(t), "3 models", "BF16, "+filepath.Join("Q4_K_M", "model-00001-of-00003.gguf"), filepath.Join("Q8_0", "a.gguf"))
}

func TestSideFilesAreToldFromTheModelByWhatTheyHold(t *testing.T) {
	side := func(changes gguf.Metadata) []byte { return contents(t, annotated(t, "olmoe", changes)) }
	sides := download{
		"a.gguf":                    side(gguf.Metadata{"general.type": gguf.String("imatrix")}),
		"lora.gguf":                 side(gguf.Metadata{"general.type": gguf.String("adapter")}),
		"vision.gguf":               side(gguf.Metadata{"general.architecture": gguf.String("clip")}),
		"dense.gguf":                side(gguf.Metadata{"olmoe.expert_count": gguf.Uint(0)}),
		"draft.gguf":                side(gguf.Metadata{"olmoe.target_layers": gguf.List([]int{1}, gguf.Uint)}),
		"mtp.gguf":                  contents(t, renamed(variant.GGUF(t, "olmoe"), "blk.0", "blk.2").Save()),
		"Q8_0.gguf":                 []byte("version https://git-lfs.github.com/spec/v1\n"),
		"old.imatrix.gguf":          []byte("not a GGUF"),
		"adapter_model.safetensors": nil,
	}
	refused(t, sides.save(t), "Q8_0.gguf", "Git LFS")
	sides["imatrix-Q4_K_M.gguf"] = ggufOf(t, "mixtral")
	dir := sides.save(t)
	sameLayers(t, dir, "mixtral")
	refused(t, filepath.Join(dir, "lora.gguf"), "no model", `"adapter"`)

	put(t, filepath.Join(dir, "half.gguf"), ggufOf(t, "olmoe")[:1<<16])
	refused(t, dir, "2 models", "half.gguf")
}

func TestAHubCacheOpensInAnyStateThatHasOneModel(t *testing.T) {
	hub := filesOf(t, reference.Path(t, "models", "mixtral", "hf"), "")
	small := download{"config.json": hub["config.json"], "model.safetensors.index.json": hub["model.safetensors.index.json"]}
	quantised, other := download{"Q4_K_M/a.gguf": ggufOf(t, "mixtral")}, download{"a.gguf": ggufOf(t, "olmoe")}
	for name, c := range map[string]struct {
		older, newer download
		main         string
	}{
		"downloaded by revision":      {older: hub},
		"main ends in a newline":      {other, quantised, newer + "\r\n"},
		"main is the older":           {hub, other, older},
		"main was deleted":            {older: quantised, main: newer},
		"main has only small files":   {hub, small, newer},
		"snapshots share their blobs": {older: quantised, newer: quantised},
	} {
		t.Run(name, func(t *testing.T) {
			repository := filepath.Join(t.TempDir(), "models--owner--name")
			c.older.cache(t, repository, older)
			c.newer.cache(t, repository, newer)
			put(t, filepath.Join(repository, "blobs", "0.incomplete"), nil)
			if c.main != "" {
				put(t, filepath.Join(repository, "refs", "main"), []byte(c.main))
			}
			sameLayers(t, repository, "mixtral")
			sameLayers(t, filepath.Dir(repository), "mixtral")
		})
	}
}

func TestAHubCacheWithoutOneModelSaysWhy(t *testing.T) {
	repository := t.TempDir()
	first := download{"a.gguf": ggufOf(t, "mixtral")}.cache(t, repository, older)
	second := download{"b.gguf": ggufOf(t, "olmoe")}.cache(t, repository, newer)
	refused(t, repository, "2 models", filepath.Join("snapshots", older, "a.gguf"), filepath.Join("snapshots", newer, "b.gguf"))

	prune := func(link string) {
		blob, err := filepath.EvalSymlinks(link)
		check(t, err)
		check(t, os.Remove(blob))
	}
	prune(filepath.Join(first, "a.gguf"))
	sameLayers(t, repository, "olmoe")
	prune(filepath.Join(second, "b.gguf"))
	refused(t, repository, "a.gguf is a link", "download it again")
	put(t, filepath.Join(repository, "blobs", "0.incomplete"), nil)
	refused(t, repository, "download stopped at", "0.incomplete")
}

func TestTheSafetensorsThatIsNamedIsTheOneOpened(t *testing.T) {
	const index = "model.safetensors.index.json"
	d := download{}
	for name, data := range filesOf(t, reference.Path(t, "models", "mixtral", "hf"), "") {
		if name == index {
			data = bytes.ReplaceAll(data, []byte("model-0"), []byte("model.safetensors-0"))
		}
		d[strings.Replace(name, "model-0", "model.safetensors-0", 1)] = data
	}
	d["tuned.safetensors"] = contents(t, filepath.Join(variant.Hub(t, "mixtral").Save(), "model.safetensors"))
	d["model.safetensors"] = contents(t, reference.Path(t, "models", "olmoe", "hf", "model.safetensors")) // of an older save
	d["model-00001-of-00003.safetensors"] = d["model.safetensors"]
	dir := d.save(t)
	for _, name := range []string{"model.safetensors-00002-of-00002.safetensors", index, "tuned.safetensors"} {
		sameLogits(t, filepath.Join(dir, name), "mixtral/hf")
	}
	refused(t, filepath.Join(dir, "model-00001-of-00003.safetensors"), "not among the shards", index)
}

func TestAFolderThatIsNoWholeModelSaysWhatItIs(t *testing.T) {
	hub := filesOf(t, reference.Path(t, "models", "mixtral", "hf"), "")
	const config, index, shard = "config.json", "model.safetensors.index.json", "model-00001-of-00002.safetensors"
	for phrase, d := range map[string]download{
		"open its base model":             {"adapter_config.json": nil, "adapter_model.safetensors": nil},
		"as the adapter":                  {"adapter_config.json": nil, "adapter_model.safetensors": nil, "training/" + config: nil, "training/model.safetensors": nil},
		"though it has pytorch_model.bin": {config: hub[config], "pytorch_model.bin": nil},
		"nor " + index:                    {config: hub[config], shard: hub[shard]},
		shard:                             {config: hub[config], index: hub[index]},
		config:                            {index: hub[index], shard: hub[shard]},
	} {
		refused(t, d.save(t), phrase)
	}
}
