package checkpoint

import (
	"cmp"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/format/safetensors"
	"github.com/sluice/sluice/internal/format/textfile"
)

// The files of a Hugging Face folder, and the limits on those that are read whole.
const (
	configFile  = "config.json"
	weightsFile = "model.safetensors"
	indexFile   = "model.safetensors.index.json"

	maxConfigBytes = 2 << 20
	maxIndexBytes  = 24 << 20
)

var hubTypes = map[safetensors.DType]quant.Type{
	safetensors.F32: quant.F32, safetensors.F16: quant.F16, safetensors.BF16: quant.BF16,
}

// openHub opens a folder as transformers saves it.
func (c *Checkpoint) openHub(dir string) error {
	c.path = dir
	config, err := c.configureHub(filepath.Join(dir, configFile))
	if err != nil {
		return err
	}
	shards, homes, err := readIndex(dir)
	if err != nil {
		return err
	}
	c.texts = []string{filepath.Join(dir, configFile)}
	if homes != nil {
		c.texts = append(c.texts, filepath.Join(dir, indexFile))
	}
	for _, shard := range shards {
		if err = c.addSafetensors(dir, shard, homes); err != nil {
			break
		}
	}
	// A tensor that shows the scheme makes the better error, so the scheme comes second.
	if scheme := config.quantisation(); scheme != "" && scheme != "mxfp4" {
		if err != nil {
			return errors.Wrapf(err, "the model is quantised by %q", scheme)
		}
		return errors.Wrapf(ErrUnsupported, "%s: quantisation by %q", dir, scheme)
	}
	return err
}

func (c *Checkpoint) configureHub(path string) (object, error) {
	var config object
	if err := textfile.ReadConfig(path, maxConfigBytes, &config); err != nil {
		return nil, err
	}
	modelType, err := config.String("model_type")
	if err == nil {
		c.family, err = findFamily(strings.TrimSuffix(modelType, "_text"), func(f *family) string { return f.name })
	}
	if err == nil {
		config, err = config.normalise(c.family.defaults)
	}
	if err == nil {
		c.settings = settings{values: config}
		c.tensors.layers = c.settings.layers()
	}
	return config, errors.Wrap(cmp.Or(err, c.settings.err), path)
}

// readIndex returns the names of a folder's safetensors files and, if it has an index, the file
// that each tensor is to be taken from.
func readIndex(dir string) (shards []string, homes map[string]string, err error) {
	if _, err := os.Lstat(filepath.Join(dir, weightsFile)); err == nil {
		return []string{weightsFile}, nil, nil
	}
	var index struct {
		Homes map[string]string `json:"weight_map"`
	}
	path := filepath.Join(dir, indexFile)
	if err := textfile.ReadJSON(path, maxIndexBytes, &index); errors.Is(err, fs.ErrNotExist) {
		return nil, nil, errors.Wrapf(fs.ErrNotExist, "%s has neither %s nor %s", dir, weightsFile, indexFile)
	} else if err != nil {
		return nil, nil, err
	}
	shards = slices.Compact(slices.Sorted(maps.Values(index.Homes)))
	if len(shards) < 1 || len(shards) > maxFiles {
		return nil, nil, errors.Errorf("%s names %d shards, but must name from 1 to %d", path, len(shards), maxFiles)
	}
	for _, shard := range shards {
		// The test is on the name alone, as the hub's cache links every file to outside its folder.
		if !filepath.IsLocal(shard) {
			return nil, nil, errors.Errorf("%s names the shard %q, which is outside its folder", path, shard)
		}
	}
	return shards, index.Homes, nil
}

func (c *Checkpoint) addSafetensors(dir, shard string, homes map[string]string) error {
	f, err := openFile(filepath.Join(dir, shard))
	if err != nil {
		return err
	}
	c.files = append(c.files, f)
	h, err := safetensors.Read(f, f.opened.Size())
	if err != nil {
		return errors.Wrap(err, f.Name())
	}
	for _, t := range h.Tensors {
		name := canonical(t.Name)
		if home, listed := homes[t.Name]; listed && home != shard || !c.tensors.wants(name) {
			continue
		}
		typ, float := hubTypes[t.DType]
		packed := t.DType == safetensors.U8 && (strings.HasSuffix(name, blocks) || strings.HasSuffix(name, scales))
		if !float && !packed {
			return errors.Wrap(unsupportedType(t.Name, string(t.DType)), f.Name())
		}
		err := c.tensors.add(&tensor{name: name, spelling: t.Name, typ: typ, packed: packed, shape: t.Shape, place: place{f, t.Offset}})
		if err != nil {
			return errors.Wrap(err, f.Name())
		}
	}
	return nil
}
