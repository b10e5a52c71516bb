package checkpoint

import (
	"os"
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/moe"
)

// A part reads one of the arrays of every expert. Its caller has checked the range.
type part interface {
	read(expert, offset int, dst []byte) error
}

// A verbatim part lies at a place just as it is wanted, and is known by where.
type verbatim func(expert int) place

func (v verbatim) read(expert, offset int, dst []byte) error { return v(expert).add(offset).read(dst) }

func (v verbatim) skip(n int) verbatim { return func(expert int) place { return v(expert).add(n) } }

// A source is a set of experts in files.
type source struct {
	experts int
	parts   [moe.Parts]part
	sizes   [moe.Parts]int
	files   []*file
}

var (
	_ moe.FileSource    = (*source)(nil)
	_ moe.CheckedSource = (*source)(nil)
)

func (s *source) watch(files []*file) {
	for _, f := range files {
		if !slices.Contains(s.files, f) {
			s.files = append(s.files, f)
		}
	}
}

func (s *source) holds(expert int, part moe.Part) bool {
	return expert >= 0 && expert < s.experts && part >= 0 && part < moe.Parts && s.sizes[part] > 0
}

// ReadExpert implements [moe.Source].
func (s *source) ReadExpert(expert int, part moe.Part, offset int, dst []byte) error {
	switch {
	case len(dst) == 0:
		return nil
	case !s.holds(expert, part):
		return errors.Errorf("there is no part %d of expert %d among %d", part, expert, s.experts)
	case offset < 0 || offset > s.sizes[part]-len(dst):
		return errors.Errorf("%d bytes at %d are outside part %d of an expert, which has %d", len(dst), offset, part, s.sizes[part])
	}
	return s.parts[part].read(expert, offset, dst)
}

// Extent implements [moe.FileSource].
func (s *source) Extent(expert int, part moe.Part) (*os.File, int64) {
	if !s.holds(expert, part) {
		return nil, 0
	}
	v, ok := s.parts[part].(verbatim)
	if !ok || v(expert).joined != nil {
		return nil, 0
	}
	at := v(expert)
	return at.file.File, at.offset
}

// Check implements [moe.CheckedSource], with one fstat for each file that the layer lies in.
func (s *source) Check() error {
	for _, f := range s.files {
		if err := f.check(); err != nil {
			return err
		}
	}
	return nil
}

// CheckKey returns a value that is equal for sources whose Check is the same, so that a run through
// all the layers of one file need ask only one of them.
func (s *source) CheckKey() any {
	if len(s.files) == 1 {
		return s.files[0]
	}
	return s
}
