package checkpoint

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/format/quant"
)

// shardName matches the end of a shard's name. Names count from 1, and split.no from 0.
var shardName = regexp.MustCompile(`-\d{5}(-of-\d{5}\.(?i:gguf))$`)

// shardPath returns the path of shard i, given that of any other.
func shardPath(path string, i int) string {
	return shardName.ReplaceAllString(path, fmt.Sprintf("-%05d${1}", i+1))
}

// openGGUF opens the model that the file at path is, or is a shard of.
func (c *Checkpoint) openGGUF(path string) error {
	f, h, err := c.openShard(path)
	if err != nil {
		return err
	}
	shards, _ := h.Metadata.Int("split.count") // absent, or zero after a merge, in a whole file
	switch {
	case shards <= 1:
		return c.addShard(f, h)
	case shards > maxFiles:
		return errors.Errorf("%s is one of %d shards, and the limit is %d", path, shards, maxFiles)
	case !shardName.MatchString(path):
		return errors.Errorf("%s is one of %d shards, but to find the others its name must end like -00001-of-%05d.gguf", path, shards, shards)
	}
	for i := range shards {
		f, h := f, h
		if other := shardPath(path, i); other != path {
			if f, h, err = c.openShard(other); err != nil {
				return errors.Wrapf(err, "shard %d of %d", i+1, shards)
			}
		}
		number, _ := h.Metadata.Int("split.no")
		if count, _ := h.Metadata.Int("split.count"); number != i || count != shards {
			return errors.Errorf("%s should be shard %d of %d, but says that it is %d of %d", f.Name(), i+1, shards, number+1, count)
		}
		if err := c.addShard(f, h); err != nil {
			return err
		}
	}
	return nil
}

func (c *Checkpoint) openShard(path string) (*file, *gguf.Header, error) {
	f, err := openFile(path)
	if err != nil {
		return nil, nil, err
	}
	c.files = append(c.files, f)
	h, err := gguf.Read(f, f.opened.Size())
	return f, h, errors.Wrap(err, path)
}

// addShard takes the settings from the first shard, and tensors from all.
func (c *Checkpoint) addShard(f *file, h *gguf.Header) error {
	if c.family == nil {
		if err := c.configureGGUF(h.Metadata); err != nil {
			return errors.Wrap(err, f.Name())
		}
		c.path = f.Name()
	}
	names := ggufNames.with(c.family.ggufNames)
	for _, t := range h.Tensors {
		if err := c.addGGUFTensor(f, t, names); err != nil {
			return errors.Wrap(err, f.Name())
		}
	}
	return nil
}

// ggufNames holds the one name that llama.cpp's own families differ in.
var ggufNames = renaming{"post_attention_norm.": "ffn_norm."}

func (c *Checkpoint) addGGUFTensor(f *file, t gguf.Tensor, names renaming) error {
	name := t.Name
	i, rest, inLayer := cutIndex(name, "blk.")
	if inLayer {
		rest, _ = names.apply(rest)
		name = layerPrefix(i) + rest
	}
	hubOrder := t.Type == gguf.OllamaMXFP4
	switch {
	case !c.tensors.wants(name):
		return nil
	case strings.HasPrefix(rest, "nextn."):
		return errors.Errorf("tensor %q is for multi-token prediction, but %s does not count its layer", t.Name, c.settings.spell(predictionLayers))
	case rest == expertTable && gguf.TypeName(t.Type) == "I32":
		return c.tensors.add(&tensor{
			place: place{file: f, offset: t.Offset}, encoding: encoding{integer: true, narrow: true}, name: name, spelling: t.Name, shape: t.Shape,
		})
	case !quant.InGGUF(t.Blocks()), hubOrder && !strings.HasSuffix(name, routedOwner+weight):
		return unsupportedType(t.Name, gguf.TypeName(t.Type))
	}
	return c.tensors.add(&tensor{
		place: place{file: f, offset: t.Offset}, encoding: encoding{typ: t.Blocks(), hubOrder: hubOrder}, name: name, spelling: t.Name, shape: t.Shape,
	})
}

// checkType fails for the GGUFs that say that they only go with a model.
func checkType(m gguf.Metadata) error {
	if typ, err := m.String("general.type"); err == nil && typ != "model" {
		return errors.Errorf("this is no model: its general.type is %.64q", typ)
	}
	return nil
}

func (c *Checkpoint) configureGGUF(m gguf.Metadata) error {
	arch, err := m.String("general.architecture")
	if err := cmp.Or(checkType(m), err, checkUntransformed(m)); err != nil {
		return err
	}
	if c.family, err = findFamily(arch, func(f *family) []string { return f.archs }); err != nil {
		return err
	}
	c.config.Name, _ = m.String("general.name")

	// Keep the architecture's keys alone: the others hold megabytes of vocabulary.
	own := gguf.Metadata{}
	for key, v := range m {
		if strings.HasPrefix(key, arch+".") {
			own[key] = v
		}
	}
	c.settings = settings{values: own, arch: arch}
	s := c.settings.reader()
	c.tensors.layers = s.layers()
	for _, k := range []key{headCount, kvHeadCount, topK, denseWidth, expertWidth, sharedWidth} {
		if k != kvHeadCount || c.family.attention == nil {
			s.fail(collapse(own, s.name(k), c.tensors.layers))
		}
	}
	return s.err
}

// collapse replaces a size that is given for each layer by one for all. Layers that have no such
// part give zero.
func collapse(m gguf.Metadata, key string, layers int) error {
	sizes, _ := m.Ints(key)
	if _, err := m.Int(key); err == nil || len(sizes) == 0 {
		return nil
	}
	sizes = slices.Compact(slices.DeleteFunc(sizes[:min(len(sizes), layers)], func(n int) bool { return n == 0 }))
	if len(sizes) > 1 {
		return errors.Wrapf(ErrUnsupported, "%s is %d in one layer and %d in another", key, sizes[0], sizes[1])
	}
	m[key] = gguf.Float(float32(cmp.Or(sizes...)))
	return nil
}
