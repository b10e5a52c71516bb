package train

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/safetensors"
	"github.com/sluice/sluice/moe/internal/saved"
)

// Save writes the last step to the folder dir: the layers, the optimiser's state, and the given
// tensors, which must include all that the store has stepped. Gradients are not saved. [Resume] goes
// on from there, and package checkpoint opens it.
//
// The folder may hold an earlier save of the same run, which stays whole until the new one is on
// the disk, so there must be room for both. Save refuses a folder that holds any other model or run, a
// later step, or the checkpoint that the layers came from. A run begins with [New], and includes all
// that is resumed from its saves. Save also refuses, with [ErrNotFinite], a tensor that is not finite.
func (s *Store) Save(dir string, dense ...Tensor) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := cmp.Or(s.err, s.checkDense(dense), s.checkRestored(dense), checkFinite(dense)); err != nil {
		return err
	}
	c, err := s.contents(dense)
	if err != nil {
		return err
	}
	return errors.Wrapf(s.saveTo(folder{s.disk, dir}, c), "saving step %d to %s", s.Steps(), dir)
}

// checkFinite keeps a tensor that the caller's own solver has ruined from replacing a good save.
func checkFinite(dense []Tensor) error {
	for _, t := range dense {
		if !allFinite(t.Values) || !allFinite(t.Values64) {
			return errors.WithStack(fmt.Errorf("nothing is saved, since tensor %q is %w", t.Name, ErrNotFinite))
		}
	}
	return nil
}

// contents is what goes into the file of tensors.
type contents struct {
	config saved.Config
	header safetensors.Header
	data   map[string][]byte
}

func (c *contents) add(name string, dtype safetensors.DType, shape []int, data []byte) {
	c.header.Tensors = append(c.header.Tensors, safetensors.Tensor{Name: name, DType: dtype, Shape: shape})
	c.data[name] = data
}

func (s *Store) contents(dense []Tensor) (_ *contents, err error) {
	given := make(map[string]Tensor, len(dense))
	for _, t := range dense {
		given[t.Name] = t
	}
	for _, name := range slices.Sorted(maps.Keys(s.dense)) {
		if _, ok := given[name]; !ok {
			return nil, errors.Errorf("tensor %q is part of this training, so Save must be given it", name)
		}
	}

	c := &contents{config: s.config, data: map[string][]byte{}}
	for _, a := range s.work.arrays {
		c.add(a.Name, a.DType, a.Shape, s.work.bytes(a))
	}
	for _, l := range s.layers {
		c.addSmall(l, given)
	}
	for _, t := range dense {
		c.addDense(t, s.dense[t.Name], s.rule)
	}
	// Wide types go first, so that every tensor is aligned.
	slices.SortFunc(c.header.Tensors, func(a, b safetensors.Tensor) int {
		return cmp.Or(cmp.Compare(b.DType, a.DType), cmp.Compare(a.Name, b.Name))
	})
	c.header.Metadata, err = encodeProgress(s.run, s.Steps(), s.rule)
	if s.note != "" {
		c.header.Metadata[noteKey] = s.note
	}
	return c, err
}

// addSmall adds a layer's router and its like, or the given tensors that stand in for them.
func (c *contents) addSmall(l *layer, given map[string]Tensor) {
	for _, t := range l.small() {
		if len(t.Values) == 0 {
			continue
		}
		if trained, ok := given[t.Name]; ok {
			t = &trained
		}
		c.add(t.Name, safetensors.F32, t.Shape, cast[byte](t.floats()))
	}
}

func (c *contents) addDense(t Tensor, h *history, r rule) {
	name := saved.DensePrefix + t.Name
	c.add(name, t.dtype(), t.Shape, t.bytes())
	if h == nil || h.steps[0] == 0 {
		return
	}
	c.add(stateName(stepCount, name), safetensors.I64, []int{1}, cast[byte](h.steps[:]))
	for i, moment := range r.moments() {
		c.add(stateName(moment, name), t.dtype(), t.Shape, h.moments[i])
	}
}

func (c *contents) write(f file) error {
	err := guard(func() error {
		return saved.WriteTensors(f, c.config, c.header, func(name string) []byte { return c.data[name] })
	})
	if err != nil {
		return err
	}
	return errors.Wrap((&snapshot{file: f}).readHeader(), "it could not be read back")
}
