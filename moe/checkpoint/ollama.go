package checkpoint

import (
	"path/filepath"
	"regexp"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/textfile"
)

// Ollama stores a model as manifests/HOST/OWNER/NAME/TAG, which names its GGUF among blobs/sha256-*.
const (
	manifestPattern  = "manifests/*/*/*/*"
	maxManifestBytes = 1 << 20
)

var blobDigest = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)

// ollamaStore returns the folder that holds the manifests and the blobs, if path is a manifest.
func ollamaStore(path string) (string, bool) {
	path, _ = filepath.Abs(path)
	manifests := filepath.Join(path, "..", "..", "..", "..")
	return filepath.Dir(manifests), filepath.Base(manifests) == "manifests" && !isGGUFName(path)
}

func (c *Checkpoint) openManifest(store, path string) error {
	var manifest struct {
		Layers []struct{ MediaType, Digest string }
	}
	if err := textfile.ReadJSON(path, maxManifestBytes, &manifest); err != nil {
		return err
	}
	var digest string
	for _, l := range manifest.Layers {
		switch l.MediaType {
		case "application/vnd.ollama.image.adapter":
			return errors.Wrapf(ErrUnsupported, "%s: a model with an adapter", path)
		case "application/vnd.ollama.image.model":
			if digest == "" { // any others are its further shards
				digest = l.Digest
			}
		}
	}
	if !blobDigest.MatchString(digest) {
		return errors.Errorf("%s names no GGUF", path)
	}
	c.texts = []string{path}
	return c.openGGUF(filepath.Join(store, "blobs", strings.Replace(digest, ":", "-", 1)))
}
