package checkpoint

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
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
	adapterFile = "adapter_config.json"
	adapterSave = "training" // the folder beside that, from which finetune resumes

	maxConfigBytes = 2 << 20
)

var hubTypes = map[safetensors.DType]quant.Type{
	safetensors.F32: quant.F32, safetensors.F16: quant.F16, safetensors.BF16: quant.BF16,
}

func isSafetensors(name string) bool { return strings.HasSuffix(name, ".safetensors") }
func isIndex(name string) bool       { return strings.HasSuffix(name, ".safetensors.index.json") }
func isHubName(name string) bool     { return name == configFile || isSafetensors(name) || isIndex(name) }

func exists(dir, name string) bool {
	_, err := os.Stat(filepath.Join(dir, name))
	return err == nil
}

// hasHubModel reports whether a folder, whose files have the given names, has a configuration and at
// least some weights. The hub's cache may hold an index alone.
func hasHubModel(dir string, names []string) bool {
	weights := func(name string) bool { return isSafetensors(name) && exists(dir, name) }
	return exists(dir, configFile) && (weights(weightsFile) || exists(dir, indexFile) && slices.ContainsFunc(names, weights))
}

// openHub opens a folder as transformers saves it, given the name of one of its files.
func (c *Checkpoint) openHub(dir, name string) error {
	c.path, c.texts = dir, []string{filepath.Join(dir, configFile)}
	switch {
	case !exists(dir, configFile) && exists(dir, adapterFile):
		return errors.Errorf("%s holds an adapter (%s) and no model: open its base model, and give this folder as the adapter (-lora)", dir, adapterFile)
	case !exists(dir, configFile):
		return errors.Wrapf(fs.ErrNotExist, "%s has no %s, which safetensors need beside them", dir, configFile)
	case exists(dir, transformFile):
		return transformed(filepath.Join(dir, transformFile))
	}
	config, err := c.configureHub(filepath.Join(dir, configFile))
	if err != nil {
		return err
	}
	shards, homes, err := c.findShards(dir, name)
	if err != nil {
		return err
	}
	scheme := config.quantisation()
	var pairs *pairing
	if scheme == "fp8" {
		if pairs, err = newPairing(config); err != nil {
			return errors.Wrap(err, filepath.Join(dir, configFile))
		}
	}
	for _, shard := range shards {
		if err = c.addSafetensors(dir, shard, homes, pairs); err != nil {
			break
		}
	}
	if err == nil && pairs != nil {
		return errors.Wrap(pairs.addTo(&c.tensors), dir)
	}
	// A tensor that shows the scheme makes the better error, so the scheme comes second.
	if scheme != "" && scheme != "mxfp4" && scheme != "fp8" {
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
		c.family, err = findFamily(strings.TrimSuffix(modelType, "_text"), func(f *family) []string { return append([]string{f.name}, f.aliases...) })
	}
	if err == nil {
		config, err = config.normalise(c.family.defaults)
	}
	if err != nil {
		return nil, errors.Wrap(err, path)
	}
	c.settings = settings{values: config}
	s := c.settings.reader()
	c.tensors = table{layers: s.layers(), naming: newHubNaming(c.family), assumed: config.assumedSizes()}
	return config, errors.Wrap(s.err, path)
}

var safetensorsShard = regexp.MustCompile(`-\d+-of-\d+\.safetensors$`)

// findShards returns the safetensors that go with the named file and, if they have an index, the one
// that each tensor is to be taken from. Saving over a folder leaves older weights there, so a file that
// is named is never passed over for another.
func (c *Checkpoint) findShards(dir, name string) (shards []string, homes map[string]string, err error) {
	index := indexFile
	switch _, err := os.Lstat(filepath.Join(dir, weightsFile)); {
	case isIndex(name):
		index = name
	case name == weightsFile, name == configFile && err == nil:
		return []string{weightsFile}, nil, nil
	}
	path := filepath.Join(dir, index)
	shards, homes, err = readIndex(path)
	absent := errors.Is(err, fs.ErrNotExist)
	switch unlisted := isSafetensors(name) && !slices.Contains(shards, name); {
	case err != nil && !absent:
		return nil, nil, err
	case unlisted && !safetensorsShard.MatchString(name):
		return []string{name}, nil, nil
	case absent:
		return nil, nil, noWeights(dir)
	case unlisted:
		return nil, nil, errors.Errorf("%s is not among the shards that %s names", name, path)
	}
	c.texts = append(c.texts, path)
	return shards, homes, nil
}

func noWeights(dir string) error {
	var only string
	for _, pattern := range []string{"pytorch_model*.bin", "*.safetensors"} {
		if names, _ := fs.Glob(os.DirFS(dir), pattern); len(names) > 0 {
			only = ", though it has " + names[0]
		}
	}
	return errors.Wrapf(fs.ErrNotExist, "%s has neither %s nor %s%s", dir, weightsFile, indexFile, only)
}

func readIndex(path string) (shards []string, homes map[string]string, err error) {
	var index safetensors.Index
	if err := textfile.ReadJSON(path, safetensors.MaxIndexBytes, &index); err != nil {
		return nil, nil, err
	}
	shards = index.Shards()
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

// addSafetensors adds a shard's tensors, but for those that the optional pairs take.
func (c *Checkpoint) addSafetensors(dir, shard string, homes map[string]string, pairs *pairing) error {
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
		if home, listed := homes[t.Name]; listed && home != shard {
			continue
		}
		name := c.tensors.naming.canonical(t.Name)
		if !c.tensors.wants(name) {
			c.tensors.ignore(t.Name)
			continue
		}
		if pairs != nil && !strings.Contains(name, hubNGrams) && pairs.take(name, storedTensor{t, f}) {
			continue
		}
		enc, known := hubEncoding(name, t.DType)
		if !known {
			return errors.Wrap(unsupportedType(t.Name, string(t.DType)), f.Name())
		}
		err := c.tensors.add(&tensor{name: name, spelling: t.Name, encoding: enc, shape: t.Shape, place: place{file: f, offset: t.Offset}})
		if err != nil {
			return errors.Wrap(err, f.Name())
		}
	}
	return nil
}

// hubEncoding returns how a tensor is stored, if one of that name may have that type.
func hubEncoding(name string, dtype safetensors.DType) (enc encoding, known bool) {
	switch nGrams := strings.Contains(name, hubNGrams); dtype {
	case safetensors.U8:
		return encoding{packed: true}, strings.HasSuffix(name, blocks) || strings.HasSuffix(name, scales)
	case safetensors.E4M3:
		return encoding{typ: quant.F8_E4M3}, nGrams
	case safetensors.I64, safetensors.I32:
		return encoding{integer: true, narrow: dtype == safetensors.I32}, nGrams || strings.HasSuffix(name, expertTable)
	default:
		enc.typ, known = hubTypes[dtype]
		return enc, known
	}
}
