package lora

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/safetensors"
	"github.com/sluice/sluice/internal/sys/disk"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/checkpoint"
)

// A Folder is adapters that have been read and checked whole. It has no more need of their files.
type Folder struct {
	Adapters Adapters
	Dropout  float64 // that they were trained with
	Root     string  // of their names: a [Base] with it saves them for the class that they were made on

	// The adapters of routed experts may not fit in memory, and PEFT's layout scatters each over a whole
	// tensor. So they lie in an unnamed temporary file, an expert at a time.
	experts *os.File
	size    int64
}

// Open reads the adapters that PEFT or [Save] has put in a folder, which path names or is a file in. It refuses
// those for another model than base and, with [checkpoint.ErrUnsupported], any option that it cannot honour.
func Open(path string, base Base) (*Folder, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, errors.Wrap(err, "the adapter")
	}
	dir := path
	if !info.IsDir() {
		if dir = filepath.Dir(path); info.Name() != configFile && info.Name() != tensorsFile {
			return nil, errors.Errorf("%s is no adapter: name the folder that has %s and %s", path, configFile, tensorsFile)
		}
	}
	r := reader{Folder: &Folder{Adapters: Adapters{}}, base: base}
	if r.config, err = readConfig(filepath.Join(dir, configFile)); err != nil {
		return nil, err
	}
	if r.file, err = openTensors(filepath.Join(dir, tensorsFile)); errors.Is(err, fs.ErrNotExist) {
		return nil, errors.Wrap(err, "an adapter must be saved as safetensors")
	} else if err != nil {
		return nil, err
	}
	defer r.file.Close()
	if err := r.read(); err != nil {
		r.Close()
		return nil, errors.Wrapf(err, "the adapter in %s", dir)
	}
	r.Dropout = r.config.Dropout
	return r.Folder, nil
}

// Close ends the use of the adapters.
func (f *Folder) Close() error {
	if f.experts == nil {
		return nil
	}
	return errors.WithStack(f.experts.Close())
}

type reader struct {
	*Folder
	base   Base
	config *config
	file   *tensorFile
}

// A pair is the two tensors of one module.
type pair struct {
	name string // as the settings call it
	a, b safetensors.Tensor
}

func (r reader) read() error {
	key, name := "base_model_name_or_path", r.config.Base
	if family := r.file.Metadata[familyKey]; family != "" {
		key, name = familyKey, family
	}
	pairs, err := r.pairs()
	if err = cmp.Or(r.base.checkBrand(key, name), err); err != nil {
		return err
	}
	apart := takeExpertsApart(pairs)
	for _, t := range r.base.Targets {
		name := respell(t.Name)
		if t.Kind == Routed {
			unwrap(pairs, t)
		}
		switch {
		case pairs[name] != nil:
			err = r.readWhole(t, pairs[name])
		case apart[name] != nil:
			err = r.readApart(t, apart[name])
		case t.Kind == Attention && endsWithAny(r.base.Root+t.Name, r.config.everywhere):
			err = errors.Errorf("it is for another model: its target_modules name %s, for which it has no tensors", t.Name)
		}
		if err != nil {
			return err
		}
		delete(pairs, name)
		delete(apart, name)
	}
	var left []string
	for _, p := range pairs {
		left = append(left, cmp.Or(p.a.Name, p.b.Name))
	}
	for name := range apart {
		left = append(left, name)
	}
	if len(left) > 0 {
		return errors.Errorf("it is for another model: this %s has no place for %q", r.base.Family, slices.Min(left))
	}
	if len(r.Adapters) == 0 {
		return errors.New("it has no tensors for a language model")
	}
	return nil
}

// pairs returns the file's modules and parameters by their respelled names.
func (r reader) pairs() (map[string]*pair, error) {
	pairs := map[string]*pair{}
	for _, t := range r.file.Tensors {
		parts := factorName.FindStringSubmatch(strings.TrimPrefix(t.Name, peftRoot))
		if parts == nil && otherModality.MatchString(t.Name) {
			continue
		} else if parts == nil {
			return nil, fmt.Errorf("tensor %q is %w, only the lora_A and lora_B of a layer's matrices", t.Name, checkpoint.ErrUnsupported)
		}
		root, name := parts[1], parts[2]
		if endsWith(name, "experts") {
			name += parts[3]
		}
		p := pairs[respell(name)]
		if p == nil {
			if p = (&pair{name: root + name}); endsWithAny(p.name+".weight", r.config.Parameters) {
				p.name += ".weight"
			}
			pairs[respell(name)], r.Root = p, root
		}
		factor := &p.a
		if parts[4] == "B" {
			factor = &p.b
		}
		if factor.Name != "" {
			return nil, errors.Errorf("tensors %q and %q are for the same matrix", factor.Name, t.Name)
		}
		*factor = t
	}
	return pairs, nil
}

// unwrap gives a pair of the experts' owner the name of their parameter t, if it has that one's shape. The
// two parameters never have the same, and PEFT's names do not say which is meant: see [Target.tensorStem].
func unwrap(pairs map[string]*pair, t Target) {
	name := respell(t.Name)
	dot := strings.LastIndexByte(name, '.')
	for _, wrapper := range []string{name[:dot], name[:dot] + innerWrapper} {
		if p := pairs[wrapper]; p != nil && len(p.a.Shape) == 2 && len(p.b.Shape) == 2 && p.a.Shape[1] == t.Inputs && p.b.Shape[0] == t.Outputs {
			p.name, pairs[name] = strings.TrimSuffix(p.name, innerWrapper)+name[dot:], p
			delete(pairs, wrapper)
			return
		}
	}
}

// factors reads a pair for some experts' matrices of a shape.
func (r reader) factors(p *pair, t Target) (adapter moe.Adapter, a, b []float32, err error) {
	adapter = t.adapter(r.config.settings(p.name))
	adapter.Source = spilled{}
	if p.a.Name == "" || p.b.Name == "" {
		return adapter, nil, nil, errors.Errorf("tensor %q lacks its other half", cmp.Or(p.a.Name, p.b.Name))
	}
	if err := adapter.Validate(); err != nil {
		return adapter, nil, nil, errors.Wrap(err, p.name)
	}
	if a, err = r.file.floats(p.a, t.Experts*adapter.Rank, t.Inputs); err == nil {
		b, err = r.file.floats(p.b, t.Outputs, t.Experts*adapter.Rank)
	}
	return adapter, a, b, err
}

func (r reader) readWhole(t Target, p *pair) error {
	adapter, a, b, err := r.factors(p, t)
	if err != nil {
		return err
	}
	return r.keep(t, adapter, a, transpose(b, t.Experts))
}

// keep takes the factors of all a target's experts, one after another.
func (f *Folder) keep(t Target, adapter moe.Adapter, a, b []float32) (err error) {
	if t.Experts == 1 {
		f.Adapters[t.Name], err = moe.NewAdapter(adapter.Rank, adapter.Scale, a, b)
		return errors.Wrap(err, t.Name)
	}
	if f.experts == nil {
		if f.experts, err = disk.CreateScratch(os.TempDir()); err != nil {
			return errors.Wrap(err, "making a temporary file for the experts' adapters")
		}
	}
	s := spilled{}
	for i, values := range [][]float32{a, b} {
		s[i] = spilledPart{f.experts, f.size, 4 * len(values) / t.Experts}
		if _, err := f.experts.WriteAt(asBytes(values), f.size); err != nil {
			return errors.Wrap(err, "writing the experts' adapters to a temporary file")
		}
		f.size += int64(4 * len(values))
	}
	adapter.Source = s
	f.Adapters[t.Name] = adapter
	return nil
}

// spilled is a source whose A and B are in a file.
type spilled [2]spilledPart

type spilledPart struct {
	file   *os.File
	offset int64
	bytes  int // for each expert
}

func (s spilled) ReadExpert(expert int, part moe.Part, offset int, dst []byte) error {
	p := s[part-moe.AdapterA]
	_, err := p.file.ReadAt(dst, p.offset+int64(expert*p.bytes+offset))
	return errors.WithStack(err)
}
