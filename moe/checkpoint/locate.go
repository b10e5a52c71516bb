package checkpoint

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/pkg/errors"
)

// open finds the model that path stands for, and reads its headers.
func (c *Checkpoint) open(path string) error {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return errors.Wrap(err, "opening the checkpoint")
	case info.IsDir():
		return c.openFolder(path)
	case isHubFile(path):
		return c.openHub(filepath.Dir(path))
	}
	return c.openGGUF(path)
}

func isHubFile(path string) bool {
	name := filepath.Base(path)
	return name == configFile || name == indexFile || name == weightsFile ||
		strings.HasPrefix(name, "model-") && strings.HasSuffix(name, ".safetensors")
}

var commitHash = regexp.MustCompile(`^[0-9a-f]{40}$`)

// openFolder prefers safetensors with their configuration to any GGUF made from them.
func (c *Checkpoint) openFolder(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return errors.WithStack(err)
	}
	names := make([]string, len(entries))
	for i, e := range entries {
		names[i] = e.Name()
	}
	configured := slices.Contains(names, configFile)
	weighted := slices.Contains(names, weightsFile) || slices.Contains(names, indexFile)
	revision, _ := os.ReadFile(filepath.Join(dir, "refs", "main")) // of a repository in the hub's cache
	switch models := ggufModels(names); {
	case configured && weighted, len(models) == 0 && (configured || weighted):
		return c.openHub(dir)
	case len(models) == 0 && commitHash.Match(revision):
		return c.openFolder(filepath.Join(dir, "snapshots", string(revision)))
	case len(models) == 0:
		return errors.Errorf("%s holds no model: no .gguf file, and no %s with safetensors", dir, configFile)
	case len(models) == 1:
		return c.openGGUF(filepath.Join(dir, models[0]))
	default:
		return errors.Errorf("%s holds %d GGUF models, so name one: %s", dir, len(models), strings.Join(models, ", "))
	}
}

// ggufModels returns one file for each model among a folder's names. Vision projectors, importance
// matrices and hidden files are not models.
func ggufModels(names []string) []string {
	var models []string
	splits := map[string]bool{}
	for _, name := range names {
		lower := strings.ToLower(name)
		if !strings.HasSuffix(lower, ".gguf") || strings.HasPrefix(name, ".") ||
			strings.Contains(lower, "mmproj") || strings.HasPrefix(lower, "imatrix") {
			continue
		}
		if first := shardPath(name, 0); !splits[first] {
			splits[first] = true
			models = append(models, name)
		}
	}
	return models
}
