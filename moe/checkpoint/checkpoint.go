// Package checkpoint opens the model files that people already have: a GGUF, whole or split, or a
// Hugging Face folder of safetensors.
//
// [Open] reads headers only, but for a save of package train, whose weights it holds to their
// checksums. It checks every feed-forward layer against the model's settings, and leaves the
// weights in their files until they are asked for. [Checkpoint.Layer] describes one such layer,
// which is all that a graph of your own needs. For a whole language model, [Checkpoint.Decoder],
// [Checkpoint.Matrix] and [Checkpoint.Vector] give the rest, under the same names and conventions
// whatever the format.
package checkpoint

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/moe"
)

// Limits on a checkpoint. Those on one file's header are in packages gguf and safetensors.
const (
	maxFiles   = 1024
	maxTensors = 1 << 18
	maxLayers  = 1024
	maxSize    = 1 << 24 // of any width or count in the settings
)

// ErrUnsupported is matched by the error for a sound checkpoint that uses an architecture, a weight
// type or a setting that Sluice lacks.
var ErrUnsupported = errors.New("not supported")

// A Checkpoint is an open model. It is safe for concurrent use.
type Checkpoint struct {
	path     string
	files    []*file
	texts    []string // the paths of a configuration and an index, or of a manifest
	family   *family
	settings settings
	tensors  table

	config Config
	layers []layer
}

// Config is what every checkpoint says of its model.
type Config struct {
	Family     string // as transformers' model_type spells it, such as "qwen3_moe", in either format
	Name       string // for display; may be empty
	Hidden     int    // values per token between layers
	Vocabulary int    // zero if there is no embedding
	Context    int    // the longest sequence, as YaRN extends it; zero if the file does not say
}

// Open opens a model by any one of its files, which may be a manifest of Ollama's, or by a folder that
// holds no other model, such as a repository in the Hugging Face cache. It never writes to them.
func Open(path string) (*Checkpoint, error) {
	c := &Checkpoint{}
	err := c.open(path)
	if err == nil {
		err = errors.Wrap(c.describe(), c.path)
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// describe works out the configuration and the layers from the settings and the tensors.
func (c *Checkpoint) describe() error {
	c.tensors.joinFactors()
	s := c.settings.reader()
	c.config.Family = c.family.name
	c.config.Hidden = s.size(hiddenSize)
	c.config.Context = max(s.integer(contextLength, 0, math.MaxInt32), c.family.rope.yarnContext(c.settings.reader()))
	if head := c.tensors.byName[output]; head != nil && !c.Has(embedding) && s.flag(tiedOutput, false) {
		c.tensors.rename(head, embedding) // a tied matrix is saved once, under either name
	}
	tokens, _ := c.tensors.sizes(embedding)
	c.config.Vocabulary = s.optionalSize(vocabularySize, tokens)
	blueprints := c.family.layers(s, &c.tensors)
	if s.refuseUnread(layerEffects); s.err != nil {
		return s.err
	}
	if !c.Has(embedding) {
		c.config.Vocabulary = 0
	} else if _, err := c.tensors.shaped(embedding, c.config.Vocabulary, c.config.Hidden); err != nil {
		return err
	}
	for i, blueprint := range blueprints {
		l, err := c.bind(i, blueprint)
		if err != nil {
			return errors.Wrapf(err, "layer %d", i)
		}
		c.layers = append(c.layers, l)
	}
	return c.tensors.checkClaimed(c.family.decoderParts)
}

// Path returns where the model's settings and tokenizer are: the first shard of a GGUF, or the
// Hugging Face folder.
func (c *Checkpoint) Path() string { return c.path }

// Files returns the path of each file that the checkpoint reads: every shard, and any
// configuration, index or manifest. In the hub's cache these are links, so compare them with
// [os.SameFile].
func (c *Checkpoint) Files() []string {
	paths := slices.Clone(c.texts)
	for _, f := range c.files {
		paths = append(paths, f.Name())
	}
	slices.Sort(paths)
	return paths
}

// Config returns the model's family and outer sizes.
func (c *Checkpoint) Config() Config { return c.config }

// TypeUsage says how much of a checkpoint has one weight type.
type TypeUsage struct {
	Type           moe.Type
	Tensors, Bytes int
}

// Types lists the types of the model's weights, with the most bytes first.
func (c *Checkpoint) Types() []TypeUsage {
	usage := map[moe.Type]TypeUsage{}
	for _, t := range c.tensors.ordered {
		if t.integer {
			continue
		}
		typ, size := t.usage()
		usage[typ] = TypeUsage{typ, usage[typ].Tensors + 1, usage[typ].Bytes + size}
	}
	return slices.SortedFunc(maps.Values(usage), func(a, b TypeUsage) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Type, b.Type))
	})
}

// Close closes the files. Layers and matrices that came from the checkpoint then fail to read, so
// close the runtime that uses them first.
func (c *Checkpoint) Close() error {
	var err error
	for _, f := range c.files {
		err = cmp.Or(err, f.close())
	}
	return err
}
