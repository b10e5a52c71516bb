package checkpoint

import (
	"fmt"
	"regexp"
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
	for _, t := range h.Tensors {
		name := strings.Replace(t.Name, ".post_attention_norm.", ".ffn_norm.", 1)
		if !c.tensors.wants(name) {
			continue
		}
		if !quant.Supported(t.Type) {
			return errors.Wrap(unsupportedType(t.Name, gguf.TypeName(t.Type)), f.Name())
		}
		err := c.tensors.add(&tensor{name: name, spelling: t.Name, typ: t.Type, shape: t.Shape, place: place{f, t.Offset}})
		if err != nil {
			return errors.Wrap(err, f.Name())
		}
	}
	return nil
}

func (c *Checkpoint) configureGGUF(m gguf.Metadata) error {
	arch, err := m.String("general.architecture")
	if err != nil {
		return err
	}
	if c.family, err = findFamily(arch, func(f *family) string { return f.arch }); err != nil {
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
	c.tensors.layers = c.settings.layers()
	return c.settings.err
}
