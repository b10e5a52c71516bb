package checkpoint_test

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/testing/needs"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/checkpoint"
)

// copyHub copies a family's folder to one with an awkward name.
func copyHub(t *testing.T, family string) string {
	dir := filepath.Join(t.TempDir(), "mes modèles [$1]")
	if runtime.GOOS != "windows" {
		dir += "*"
	}
	check(t, os.CopyFS(dir, os.DirFS(reference.Path(t, "models", family, "hf"))))
	return dir
}

func rewrite(t *testing.T, path string, change func([]byte) []byte) {
	t.Helper()
	data, err := os.ReadFile(path)
	check(t, err)
	check(t, os.WriteFile(path, change(data), 0o644))
}

func TestASplitGGUFOpensFromAnyShardOrItsFolder(t *testing.T) {
	paths := variant.GGUF(t, "olmoe").SaveSplit(3)
	for _, path := range append(paths, filepath.Dir(paths[0])) {
		sameLayers(t, path, "olmoe")
		if got := open(t, path).Path(); got != paths[0] {
			t.Errorf("the metadata is said to be in %s", got)
		}
	}
}

func TestFilesListsEverythingThatIsRead(t *testing.T) {
	paths := variant.GGUF(t, "olmoe").SaveSplit(3)
	if got := open(t, paths[1]).Files(); !slices.Equal(got, paths) {
		t.Errorf("got %q, want %q", got, paths)
	}
	dir, want := copyHub(t, "mixtral"), []string(nil)
	for _, name := range []string{"config.json", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"} {
		want = append(want, filepath.Join(dir, name))
	}
	if got := open(t, dir).Files(); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestAShardThatIsMissingMisplacedOrRenamedIsNamed(t *testing.T) {
	paths := variant.GGUF(t, "olmoe").SaveSplit(3)
	check(t, os.Rename(paths[2], paths[1]))
	refused(t, paths[0], paths[1], "should be shard 2 of 3")
	renamed := filepath.Join(t.TempDir(), "renamed.gguf")
	check(t, os.Rename(paths[1], renamed))
	refused(t, paths[0], paths[1], "shard 2 of 3")
	refused(t, renamed, "-00001-of-00003.gguf")

	dir := copyHub(t, "mixtral")
	check(t, os.Remove(filepath.Join(dir, "model-00002-of-00002.safetensors")))
	refused(t, dir, "model-00002-of-00002.safetensors")
}

func TestAFolderOpensItsOneGGUFAndListsSeveral(t *testing.T) {
	path := variant.GGUF(t, "olmoe").Save()
	dir := filepath.Dir(path)
	for _, name := range []string{"mmproj-F16.gguf", "._model.gguf", "config.json"} {
		check(t, os.WriteFile(filepath.Join(dir, name), []byte("{}"), 0o644))
	}
	sameLayers(t, dir, "olmoe")
	check(t, os.Link(path, filepath.Join(dir, "other.GGUF")))
	refused(t, dir, "2 models", "model.gguf, other.GGUF")
	refused(t, t.TempDir(), "holds no model")
}

func TestAMissingFileSaysSo(t *testing.T) {
	_, err := checkpoint.Open(filepath.Join(t.TempDir(), "absent.gguf"))
	if reference.Refused(t, err, "absent.gguf"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("%v does not match fs.ErrNotExist", err)
	}
	dir := copyHub(t, "olmoe")
	check(t, os.Remove(filepath.Join(dir, "model.safetensors")))
	refused(t, dir, "neither model.safetensors nor")
}

func TestAFolderOpensByAnyPathToItOrItsFiles(t *testing.T) {
	dir := copyHub(t, "mixtral")
	for _, path := range []string{dir + "/", dir + "/config.json", dir + "/model-00002-of-00002.safetensors"} {
		sameLayers(t, path, "mixtral")
	}
	t.Run("working directory", func(t *testing.T) {
		t.Chdir(dir)
		open(t, ".")
	})
}

func TestTheHubCachesLinksAreFollowed(t *testing.T) {
	needs.Symlinks(t)
	const revision = "0123456789abcdef0123456789abcdef01234567"
	blobs := copyHub(t, "mixtral")
	snapshot := filepath.Join(filepath.Dir(blobs), "snapshots", revision)
	check(t, os.MkdirAll(snapshot, 0o755))
	entries, err := os.ReadDir(blobs)
	check(t, err)
	for i, e := range entries {
		check(t, os.Rename(filepath.Join(blobs, e.Name()), filepath.Join(blobs, fmt.Sprint(i))))
		check(t, os.Symlink(filepath.Join("..", "..", filepath.Base(blobs), fmt.Sprint(i)), filepath.Join(snapshot, e.Name())))
	}
	sameLayers(t, snapshot, "mixtral")

	repository := filepath.Dir(blobs)
	check(t, os.Mkdir(filepath.Join(repository, "refs"), 0o755))
	check(t, os.WriteFile(filepath.Join(repository, "refs", "main"), []byte(revision), 0o644))
	sameLayers(t, repository, "mixtral")
}

func TestAnIndexMayBeAsLargeAsThatOfTheLargestModel(t *testing.T) {
	dir := copyHub(t, "mixtral")
	rewrite(t, filepath.Join(dir, "model.safetensors.index.json"), func(index []byte) []byte {
		return append(index, bytes.Repeat([]byte{' '}, 27<<20)...)
	})
	open(t, dir)
}

func TestAnIndexCannotPointOutsideItsFolder(t *testing.T) {
	const shard = "model-00002-of-00002.safetensors"
	for _, absolute := range []bool{false, true} {
		dir, outside := copyHub(t, "mixtral"), "../"+shard
		check(t, os.Rename(filepath.Join(dir, shard), filepath.Join(dir, outside)))
		if absolute {
			outside = filepath.ToSlash(filepath.Join(dir, outside))
		}
		rewrite(t, filepath.Join(dir, "model.safetensors.index.json"), func(index []byte) []byte {
			return bytes.ReplaceAll(index, []byte(shard), []byte(outside))
		})
		refused(t, dir, "outside its folder")
	}
}

func TestWhatAFailedDownloadLeavesIsNamed(t *testing.T) {
	for phrase, spoil := range map[string]func([]byte) []byte{
		"cut short":              func(b []byte) []byte { return b[:len(b)-1] },
		"ends within its header": func(b []byte) []byte { return b[:100] },
		"is empty":               func([]byte) []byte { return nil },
		"Git LFS pointer":        func([]byte) []byte { return []byte("version https://git-lfs.github.com/spec/v1\nsize 9\n") },
		"HTML page":              func([]byte) []byte { return []byte("\n<!DOCTYPE html><title>404</title>") },
	} {
		path, dir := variant.GGUF(t, "olmoe").Save(), copyHub(t, "olmoe")
		rewrite(t, path, spoil)
		refused(t, path, "model.gguf", phrase)
		rewrite(t, filepath.Join(dir, "model.safetensors"), spoil)
		refused(t, dir, "model.safetensors", phrase)
	}
}

func TestAFileThatChangesInUseIsAnErrorAndNoCrash(t *testing.T) {
	path := variant.GGUF(t, "olmoe").Save()
	c := open(t, path)
	l := layer(t, c, 1)
	source := l.Source.(moe.CheckedSource)
	check(t, source.Check())

	check(t, os.Chtimes(path, time.Time{}, time.Now().Add(time.Hour)))
	reference.Refused(t, source.Check(), path, "changed while in use")
	_, err := c.Vector("output_norm.weight", 64)
	reference.Refused(t, err, "changed while in use")

	check(t, os.Truncate(path, 100))
	reference.Refused(t, source.Check(), "has 100")
	reference.Refused(t, source.ReadExpert(0, moe.Up, 0, make([]byte, 8)), path, "cut short")

	check(t, c.Close())
	reference.Refused(t, source.ReadExpert(0, moe.Up, 0, make([]byte, 8)), "closed")
}

func TestAFileThatIsReplacedInUseStillGivesItsOwnBytes(t *testing.T) {
	needs.UnlockedFiles(t)
	path := variant.GGUF(t, "olmoe").Save()
	c := open(t, path)
	before := fmt.Sprint(summary(t, c))
	check(t, os.Rename(variant.GGUF(t, "mixtral").Save(), path))
	check(t, layer(t, c, 0).Source.(moe.CheckedSource).Check())
	if fmt.Sprint(summary(t, c)) != before {
		t.Error("the layers changed")
	}
}

func TestAFailedOpenLeavesNoFileOpen(t *testing.T) {
	paths := variant.GGUF(t, "olmoe").SaveSplit(4)
	check(t, os.Remove(paths[3]))
	before, err := os.ReadDir("/dev/fd")
	if err != nil {
		t.Skip(err)
	}
	refused(t, paths[1], "shard 4")
	if after, _ := os.ReadDir("/dev/fd"); len(after) > len(before) {
		t.Errorf("%d files were open, and now %d are", len(before), len(after))
	}
}

// manyExperts saves a GGUF with a tensor for each expert, of the given width.
func manyExperts(t testing.TB, layers, experts, width int) string {
	m := variant.GGUF(t, "mixtral")
	clear(m.Tensors)
	for key, n := range map[string]int{"block_count": layers, "expert_count": experts, "embedding_length": 2, "feed_forward_length": width} {
		m.Metadata["llama."+key] = gguf.Uint(n)
	}
	data := make([]byte, 8*width)
	for i := range layers {
		m.Tensors[fmt.Sprintf("blk.%d.ffn_gate_inp.weight", i)] = variant.Floats(make([]float32, 2*experts), experts, 2)
		for expert := range experts {
			for name, shape := range map[string][]int{"gate": {width, 2}, "up": {width, 2}, "down": {2, width}} {
				m.Tensors[fmt.Sprintf("blk.%d.ffn_%s.%d.weight", i, name, expert)] = variant.Tensor{Type: quant.F32, Shape: shape, Data: data}
			}
		}
	}
	return m.Save()
}

func TestOpeningCostsMemoryByTheTensorAndNotByTheByte(t *testing.T) {
	needs.SteadyPools(t)
	cost := func(layers, experts, width int) int {
		path := manyExperts(t, layers, experts, width)
		return reference.Allocated(func() { open(t, path) })
	}
	base := cost(4, 100, 1)
	if wide := cost(4, 100, 1000); wide > base*11/10 {
		t.Errorf("opening takes %d bytes, and %d with larger experts", base, wide)
	}
	if most := max(cost(40, 100, 1), cost(4, 1000, 1)); most > 12*base {
		t.Errorf("opening takes %d bytes, and %d with ten times the tensors", base, most)
	}
}

func BenchmarkOpen(b *testing.B) {
	for _, size := range [][2]int{{6, 128}, {60, 128}, {60, 1280}} {
		b.Run(fmt.Sprintf("layers=%d/experts=%d", size[0], size[1]), func(b *testing.B) {
			path := manyExperts(b, size[0], size[1], 1)
			b.ReportAllocs()
			for b.Loop() {
				c, err := checkpoint.Open(path)
				check(b, err)
				check(b, c.Close())
			}
		})
	}
}
