package checkpoint

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/format/textfile"
)

// open reads the headers of the model that path stands for.
func (c *Checkpoint) open(path string) (err error) {
	if _, err := os.Lstat(path); err != nil {
		return errors.Wrap(err, "opening the checkpoint")
	}
	if isFolder(path) {
		if path, err = findModel(path); err != nil {
			return err
		}
	}
	if name := filepath.Base(path); isHubName(name) {
		return c.openHub(filepath.Dir(path), name)
	}
	if store, ok := ollamaStore(path); ok {
		return c.openManifest(store, path)
	}
	return c.openGGUF(path)
}

func isFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

func isGGUFName(name string) bool { return strings.EqualFold(filepath.Ext(name), ".gguf") }

// searchDepth is how far below a folder a model may lie, as in OWNER/NAME or gguf/Q4_K_M.
const searchDepth = 2

// findModel returns a file of the one model in a folder. If there is none, it returns what comes
// nearest, so that opening it says what is wrong.
func findModel(dir string) (string, error) {
	s := search{seen: map[string]bool{}}
	if err := s.folder(dir, searchDepth); err != nil {
		return "", err
	}
	if len(s.models) > 1 {
		return "", errors.Errorf("%s holds %d models, so name one: %s", dir, len(s.models), listModels(dir, s.models))
	}
	if partial, _ := fs.Glob(os.DirFS(dir), "blobs/*.incomplete"); len(s.models) == 0 && len(partial) > 0 {
		return "", errors.Errorf("%s holds no model yet: its download stopped at %s", dir, partial[0])
	}
	if found := slices.Concat(s.models, s.broken, s.others); len(found) > 0 {
		return found[0], nil
	}
	return "", errors.Errorf("%s holds no model: no .gguf file, and no %s with safetensors", dir, configFile)
}

func listModels(dir string, paths []string) string {
	const most = 32
	var names []string
	for _, path := range paths[:min(len(paths), most)] {
		name, _ := filepath.Rel(dir, path)
		names = append(names, strings.TrimSuffix(name, string(filepath.Separator)+configFile))
	}
	if len(paths) > most {
		names = append(names, "...")
	}
	return strings.Join(names, ", ")
}

// A search collects one path for each thing below a folder that looks like a model.
type search struct {
	models []string
	broken []string        // what a failed download or a pruned cache left
	others []string        // sound files that are no Mixture-of-Experts model
	seen   map[string]bool // the targets of links, since snapshots share their files
}

// folder looks in dir, and only if that has no model, up to depth folders below.
func (s *search) folder(dir string, depth int) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return errors.WithStack(err)
	}
	var names []string
	for _, e := range entries {
		if !strings.HasPrefix(e.Name(), ".") {
			names = append(names, e.Name())
		}
	}
	before := len(s.models)
	switch s.files(dir, names); {
	case len(s.models) > before:
	case slices.Contains(names, "snapshots"):
		s.repository(dir)
	case slices.Contains(names, "manifests") && slices.Contains(names, "blobs"):
		manifests, _ := fs.Glob(os.DirFS(dir), manifestPattern)
		for _, name := range manifests {
			s.models = append(s.models, filepath.Join(dir, name))
		}
	case depth > 0:
		for _, name := range names {
			if name != adapterSave || !slices.Contains(names, adapterFile) {
				s.subfolder(filepath.Join(dir, name), depth-1)
			}
		}
	}
	return nil
}

// subfolder passes over what cannot be listed: a file, or somebody else's folder.
func (s *search) subfolder(dir string, depth int) {
	if isFolder(dir) {
		_ = s.folder(dir, depth)
	}
}

var commitHash = regexp.MustCompile(`^[0-9a-f]{40}$`)

// repository looks in the hub's cache. The snapshot of the main branch comes first, but there is none
// after a download by revision, and it has no weights if a later download took only a small file.
func (s *search) repository(dir string) {
	const maxRefBytes = 1 << 10
	ref, _ := textfile.Read(filepath.Join(dir, "refs", "main"), maxRefBytes)
	before := len(s.models)
	if main := strings.TrimSpace(string(ref)); commitHash.MatchString(main) {
		s.subfolder(filepath.Join(dir, "snapshots", main), searchDepth)
	}
	if len(s.models) == before {
		s.subfolder(filepath.Join(dir, "snapshots"), searchDepth+1)
	}
}

// files sorts the files of one folder. It prefers safetensors to any GGUF made from them.
func (s *search) files(dir string, names []string) {
	config := filepath.Join(dir, configFile)
	if hasHubModel(dir, names) {
		s.models = append(s.models, config)
		return
	}
	splits := map[string]bool{}
	for _, name := range names {
		path, first := filepath.Join(dir, name), shardPath(name, 0)
		if _, manifest := ollamaStore(path); manifest {
			s.models = append(s.models, path)
		} else if isGGUFName(name) && !splits[first] {
			splits[first] = true
			s.gguf(path)
		}
	}
	if slices.ContainsFunc(names, isHubName) {
		s.broken = append(s.broken, config)
	}
}

var sideName = regexp.MustCompile(`(?i)mmproj|imatrix`)

// gguf goes by the header, since uploaders name their files as they like. A file cut short may be the
// model that is meant, unless its name says otherwise.
func (s *search) gguf(path string) {
	f, err := openFile(path)
	if err != nil {
		s.broken = append(s.broken, path)
		return
	}
	defer f.Close()
	target, _ := filepath.EvalSymlinks(path)
	if s.seen[target] {
		return
	}
	s.seen[target] = true
	if h, err := gguf.Read(f, f.opened.Size()); err == nil && isModel(h) || err != nil && !sideName.MatchString(filepath.Base(path)) {
		s.models = append(s.models, path)
	} else {
		s.others = append(s.others, path)
	}
}

// isModel tells a Mixture-of-Experts model from what is published beside one: a vision projector, an
// importance matrix, an adapter, a vocabulary, or a draft model for speculative decoding.
func isModel(h *gguf.Header) bool {
	m := h.Metadata
	if shard, _ := m.Int("split.no"); shard > 0 {
		return true // only the first shard says what it is
	}
	arch, _ := m.String("general.architecture")
	experts, _ := m.Int(arch + "." + expertCount.gguf)
	shards, _ := m.Int("split.count")
	firstLayer := slices.ContainsFunc(h.Tensors, func(t gguf.Tensor) bool { return strings.HasPrefix(t.Name, layerPrefix(0)) })
	return checkType(m) == nil && experts > 0 && !m.Has(arch+".target_layers") && (firstLayer || shards > 1)
}
