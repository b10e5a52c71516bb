package train

import (
	"cmp"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/safetensors"
	"github.com/sluice/sluice/moe/internal/saved"
)

// Resume returns a store as it was when it saved to the folder from, with the same optimiser. Its
// working file is in dir, as for [New]. Follow it with [Store.Restore] if tensors were saved too.
// All that it reads is held to the save's checksums.
//
// If the folder holds no save, as when the first was cut short, the error matches fs.ErrNotExist.
func Resume(dir, from string) (*Store, error) { return resumeOn(osDisk{}, dir, from) }

func resumeOn(d fileSystem, dir, from string) (_ *Store, err error) {
	defer func() { err = errors.Wrapf(err, "resuming from %s", from) }()
	config, err := readConfig(d, from)
	if err != nil {
		return nil, err
	}
	last, err := openSnapshot(d, filepath.Join(from, tensorsFile))
	if err != nil {
		return nil, err
	}
	defer last.Close()
	s, err := plan(d, config, last.rule)
	if err != nil {
		return nil, err
	}
	if err := last.tensors.Verify(config); err != nil {
		return nil, err
	}
	if s.run, err = last.run(); err != nil {
		return nil, err
	}
	s.steps.Store(int64(last.step))
	s.note = last.tensors.Metadata[noteKey]

	// All is checked against the file before the working file takes any room.
	l := newLoader(last.tensors)
	stored := make([]safetensors.Tensor, len(s.work.arrays))
	for i, a := range s.work.arrays {
		stored[i] = l.take(a.Name, a.DType, a.Shape)
	}
	for i, layer := range s.layers {
		l.loadSmall(layer, config.Layers[i].SharedGate)
	}
	l.loadDense(s.dense, s.rule)
	if err := l.finish(); err != nil {
		return nil, err
	}
	s, err = s.start(dir, func() error {
		return spread(len(stored), func(i int) error { return l.read(stored[i], s.work.bytes(s.work.arrays[i])) })
	})
	if errors.Is(err, fs.ErrNotExist) { // which would have the caller start afresh
		return nil, errors.New(err.Error())
	}
	return s, err
}

// A loader takes a snapshot's tensors one by one, and keeps the first error.
type loader struct {
	from *saved.Tensors
	left map[string]safetensors.Tensor
	err  error
}

func newLoader(from *saved.Tensors) *loader {
	l := &loader{from: from, left: make(map[string]safetensors.Tensor, len(from.List))}
	for _, t := range from.List {
		l.left[t.Name] = t
	}
	return l
}

func (l *loader) has(name string) bool {
	_, ok := l.left[name]
	return ok
}

func (l *loader) take(name string, dtype safetensors.DType, shape []int) safetensors.Tensor {
	t, ok := l.left[name]
	delete(l.left, name)
	switch {
	case l.err != nil:
	case !ok:
		l.err = errors.Errorf("tensor %q is missing", name)
	case t.DType != dtype || !slices.Equal(t.Shape, shape):
		l.err = errors.Errorf("tensor %q is %s%v, but must be %s%v", name, t.DType, t.Shape, dtype, shape)
	}
	return t
}

func (l *loader) read(t safetensors.Tensor, dst []byte) error {
	if err := l.from.Read(t, dst); err != nil {
		return err
	}
	if t.DType == safetensors.I64 && slices.Min(cast[int64](dst)) < 0 {
		return errors.Errorf("tensor %q has a negative count of steps", t.Name)
	}
	return nil
}

func (l *loader) bytes(name string, dtype safetensors.DType, shape []int) []byte {
	t := l.take(name, dtype, shape)
	if l.err != nil {
		return nil
	}
	data := alignedBytes(int(t.Size()))
	l.err = l.read(t, data)
	return data
}

func (l *loader) loadSmall(into *layer, gated bool) {
	for _, t := range into.small() {
		if isGate := t == &into.sharedGate; isGate && gated || !isGate && l.has(t.Name) {
			t.Values = cast[float32](l.bytes(t.Name, safetensors.F32, t.Shape))
		}
	}
}

func (l *loader) loadDense(into map[string]*history, r rule) {
	for _, t := range l.from.List {
		name, ok := strings.CutPrefix(t.Name, saved.DensePrefix)
		if !ok {
			continue
		}
		h := &history{dtype: safetensors.F32, shape: t.Shape}
		if t.DType == safetensors.F64 {
			h.dtype = t.DType
		}
		into[name], h.saved = h, l.bytes(t.Name, h.dtype, t.Shape)
		if !l.has(stateName(stepCount, t.Name)) { // a solver of the caller's own trains it
			continue
		}
		if steps := l.take(stateName(stepCount, t.Name), safetensors.I64, []int{1}); l.err == nil {
			l.err = l.read(steps, cast[byte](h.steps[:]))
		}
		for _, moment := range r.moments() {
			h.moments = append(h.moments, l.bytes(stateName(moment, t.Name), h.dtype, t.Shape))
		}
	}
}

// finish refuses a tensor that nothing took, since to leave it out would be to train some other model.
func (l *loader) finish() error {
	if len(l.left) == 0 {
		return l.err
	}
	return cmp.Or(l.err, errors.Errorf("tensor %q has no place in the model", slices.Min(slices.Collect(maps.Keys(l.left)))))
}
