package train

import (
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/format/safetensors"
	"github.com/sluice/sluice/moe"
)

// A stack is a moe.Source of float32 experts in the working file.
type stack struct {
	work    *workFile
	experts int
	parts   [moe.Parts]*part // nil for those that the experts lack, as float32 does scales
}

// A part is one matrix, or one bias as a single row, of all a stack's experts.
type part struct {
	work       *workFile
	rows, cols int
	weights    array

	// Only trainable experts have these.
	moments   []array
	gradient  array
	gradients []gradient // what that holds for each expert
	bounds    []bounds   // for each expert
}

func (p *part) size() int { return p.rows * p.cols }

// of returns an expert's share of one of the part's arrays.
func (p *part) of(a array, expert int) []float32 {
	return cast[float32](p.work.bytes(a))[expert*p.size():][:p.size():p.size()]
}

var partNames = [...]string{"ffn_gate", "ffn_up", "ffn_down"}

// placeStack places experts under GGUF's names for them, which have a prefix and an owner. Their
// arrays start with a dimension for the expert if they are stacked, and otherwise there is just one.
func placeStack(w *workFile, prefix, owner string, ffn moe.FFN, hidden int, stacked ...int) *stack {
	s := &stack{work: w, experts: 1}
	if len(stacked) > 0 {
		s.experts = stacked[0]
	}
	for which := range s.parts {
		if ffn.Size(hidden, moe.Part(which)) == 0 {
			continue
		}
		matrix := which % len(partNames)
		rows, cols := ffn.Width, hidden
		if moe.Part(matrix) == moe.Down {
			rows, cols = cols, rows
		}
		shape, suffix := []int{rows, cols}, ".weight"
		if which != matrix {
			shape, suffix, rows, cols = []int{rows}, ".bias", 1, rows
		}
		weights := w.place(prefix+partNames[matrix]+owner+suffix, safetensors.F32, slices.Concat(stacked, shape)...)
		s.parts[which] = &part{work: w, rows: rows, cols: cols, weights: weights}
	}
	return s
}

func (s *stack) find(expert int, which moe.Part) (*part, error) {
	if expert < 0 || expert >= s.experts || which < 0 || int(which) >= len(s.parts) || s.parts[which] == nil {
		return nil, errors.Errorf("there is no part %d of expert %d among %d", which, expert, s.experts)
	}
	return s.parts[which], nil
}

// ReadExpert implements [moe.Source].
func (s *stack) ReadExpert(expert int, which moe.Part, offset int, dst []byte) error {
	if len(dst) == 0 {
		return nil
	}
	p, err := s.find(expert, which)
	if err != nil {
		return err
	}
	if offset < 0 || offset > 4*p.size()-len(dst) {
		return errors.Errorf("%d bytes at %d are outside part %d of an expert, which has %d", len(dst), offset, which, 4*p.size())
	}
	_, err = s.work.file.ReadAt(dst, p.weights.Offset+int64(4*expert*p.size()+offset))
	return errors.Wrap(err, "reading the working file")
}

// fill copies the experts from a source, which has them in ffn's types.
func (s *stack) fill(source moe.Source, ffn moe.FFN) error {
	types := [len(s.parts)]moe.Type{ffn.Gate, ffn.Up, ffn.Down, moe.F32, moe.F32, moe.F32}
	err := spread(s.experts*len(s.parts), func(task int) error {
		expert, which := task/len(s.parts), moe.Part(task%len(s.parts))
		p := s.parts[which]
		if p == nil {
			return nil
		}
		reader := func(which moe.Part) rangeReader {
			return func(offset int, dst []byte) error {
				return errors.Wrapf(source.ReadExpert(expert, which, offset, dst), "reading expert %d", expert)
			}
		}
		if quant.Apart(types[which]) {
			return decodeApart(p.of(p.weights, expert), types[which], p.cols, reader(which), reader(moe.GateScales+which))
		}
		return decode(p.of(p.weights, expert), types[which], reader(which))
	})
	if checked, ok := source.(moe.CheckedSource); ok && err == nil {
		return checked.Check()
	}
	return err
}
