package checkpoint

import (
	"cmp"
	"strconv"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/moe"
)

// This file finds each part of an expert among the ways that files store it:
//
//   - all experts stacked in one tensor, or a tensor for each;
//   - gate and up apart, fused as two halves, or fused with their rows interleaved;
//   - rows as Sluice wants them, transposed, or as MXFP4 in the hub's order, with its scales apart or not;
//   - scales within the blocks, or in a tensor of their own.

// What follows "ffn_up" and its like in the name of a stacked tensor.
const (
	denseOwner  = ""
	routedOwner = "_exps"
	sharedOwner = "_shexp"
)

// expertStem names one expert's own tensor, as the first GGUFs of Mixtral did.
func expertStem(projection string, expert int) string { return projection + "." + strconv.Itoa(expert) }

// A stack is a set of experts of one form.
type stack struct {
	owner   string
	experts int
	// Where gate and up are fused, their rows may alternate, and stacked floats may be transposed.
	interleaved, transposed bool
}

// A selection is the rows of a stored matrix or bias that make up one part.
type selection struct {
	projection         string
	first, step, count int
	stored             int // rows in all
}

// A matrix is one of the three of every expert.
type matrix struct {
	typ            moe.Type
	blocks, scales part // the second only if the type keeps them apart
}

// source finds the stack's parts, and completes ffn with their types, and their width if it has none.
func (f *finder) source(ffn *moe.FFN, s stack) *source {
	if ffn.Width == 0 {
		ffn.Width = f.width(s)
	}
	gate := selection{"ffn_gate", 0, 1, ffn.Width, ffn.Width}
	up := selection{"ffn_up", 0, 1, ffn.Width, ffn.Width}
	down := selection{"ffn_down", 0, 1, f.hidden, f.hidden}
	if fused := "ffn_gate_up"; !ffn.Plain && (f.stores(s, fused, weight) || f.stores(s, fused, blocks)) {
		gate = selection{fused, 0, 1, ffn.Width, 2 * ffn.Width}
		up = selection{fused, ffn.Width, 1, ffn.Width, 2 * ffn.Width}
		if s.interleaved {
			gate.step, up.first, up.step = 2, 1, 2
		}
	}
	ffn.Biased = ffn.Biased || f.stores(s, down.projection, bias)

	src := &source{experts: s.experts}
	for part, rows := range []selection{moe.Gate: gate, moe.Up: up, moe.Down: down} {
		if moe.Part(part) == moe.Gate && ffn.Plain {
			continue
		}
		typ, cols := []*moe.Type{&ffn.Gate, &ffn.Up, &ffn.Down}[part], []int{f.hidden, f.hidden, ffn.Width}[part]
		m := f.weights(s, rows, cols)
		*typ, src.parts[part], src.parts[moe.GateScales+moe.Part(part)] = m.typ, m.blocks, m.scales
		if ffn.Biased {
			src.parts[moe.GateBias+moe.Part(part)] = f.biases(s, rows)
		}
	}
	for part := range src.parts {
		src.sizes[part] = ffn.Size(f.hidden, moe.Part(part))
	}
	src.watch(f.files)
	return src
}

// width returns the experts' width as their tensors have it, for files that do not state it.
func (f *finder) width(s stack) int {
	for _, stem := range []string{"ffn_down" + s.owner, expertStem("ffn_down", 0)} {
		if t := f.tensors.byName[f.prefix+stem+weight]; t != nil && len(t.shape) > 0 {
			return min(t.shape[len(t.shape)-1], maxSize)
		}
	}
	f.err = cmp.Or(f.err, f.tensors.missing(f.prefix+"ffn_down"+s.owner+weight))
	return 1
}

func (f *finder) stores(s stack, projection, suffix string) bool {
	return f.has(projection+s.owner+suffix) || s.owner == routedOwner && f.has(expertStem(projection, 0)+suffix)
}

func (f *finder) weights(s stack, rows selection, cols int) matrix {
	if f.stores(s, rows.projection, blocks) {
		const blockValues = 32
		codes, _ := f.locate(s, rows.projection, blocks, rows.stored, cols/blockValues, blockValues/2)
		exponents, _ := f.locate(s, rows.projection, scales, rows.stored, cols/blockValues)
		return matrix{typ: quant.MXFP4, blocks: joinedMXFP4(codes, exponents, rows, cols/blockValues)}
	}
	if s.transposed && f.has("ffn_gate_up"+s.owner+weight) {
		at, t := f.locate(s, rows.projection, weight, cols, rows.stored)
		if quant.BlockValues(t.typ) > 1 {
			f.err = cmp.Or(f.err, errors.Wrapf(ErrUnsupported, "experts of type %v that are stored transposed", t.typ))
		}
		return matrix{typ: t.typ, blocks: transposed(at, rows, cols, quant.Size(t.typ, 1))}
	}
	at, t := f.locate(s, rows.projection, weight, rows.stored, cols)
	rowBytes := quant.Size(t.typ, cols)
	switch {
	case t.hubOrder:
		return matrix{typ: t.typ, blocks: picked(at, rows, rowBytes, reorderBlocks)}
	case rows.step != 1:
		return matrix{typ: t.typ, blocks: picked(at, rows, rowBytes, func(dst, src []byte) { copy(dst, src) })}
	}
	if at = at.skip(rows.first * rowBytes); f.err == nil && s.owner == routedOwner {
		if m, ok := readApart(at, s.experts, rows, cols); ok {
			return m
		}
	}
	return matrix{typ: t.typ, blocks: at}
}

func (f *finder) biases(s stack, rows selection) part {
	at, t := f.locate(s, rows.projection, bias, rows.stored)
	typ := t.typ
	if typ == quant.F32 && rows.step == 1 {
		return at.skip(4 * rows.first)
	}
	if rows.stored%quant.BlockValues(typ) != 0 {
		f.err = cmp.Or(f.err, errors.Errorf("a bias of %d values is not whole %v blocks", rows.stored, typ))
	}
	return widened(at, typ, rows)
}

// locate claims an array of the given shape for each expert.
func (f *finder) locate(s stack, projection, suffix string, shape ...int) (verbatim, encoding) {
	stacked := projection + s.owner + suffix
	if s.owner == routedOwner && !f.has(stacked) && f.anyOwn(s, projection, suffix) {
		return f.locateOwn(s, projection, suffix, shape)
	}
	if s.owner == routedOwner {
		shape = append([]int{s.experts}, shape...)
	}
	t := f.claim(stacked, shape...)
	if t == nil || !f.packedAsNamed(t, suffix) {
		return nil, encoding{}
	}
	stride := t.values() / s.experts
	if !t.packed {
		stride = quant.Size(t.typ, stride)
	}
	return func(expert int) place { return t.add(expert * stride) }, t.encoding
}

// anyOwn looks at two experts, so that if the first is missing, it is the one that is named.
func (f *finder) anyOwn(s stack, projection, suffix string) bool {
	return f.has(expertStem(projection, 0)+suffix) || f.has(expertStem(projection, s.experts-1)+suffix)
}

func (f *finder) locateOwn(s stack, projection, suffix string, shape []int) (verbatim, encoding) {
	var tensors []*tensor
	for expert := range s.experts {
		t := f.claim(expertStem(projection, expert)+suffix, shape...)
		if t == nil || !f.packedAsNamed(t, suffix) {
			return nil, encoding{}
		}
		if tensors = append(tensors, t); t.encoding != tensors[0].encoding {
			f.err = errors.Wrapf(ErrUnsupported, "tensor %q has type %v, and %q has %v: experts of one layer that differ in type",
				t.spelling, t.typ, tensors[0].spelling, tensors[0].typ)
		}
	}
	return func(expert int) place { return tensors[expert].place }, tensors[0].encoding
}

// packedAsNamed fails for blocks or scales that are not plain bytes.
func (f *finder) packedAsNamed(t *tensor, suffix string) bool {
	if !t.packed && (suffix == blocks || suffix == scales) {
		f.err = unsupportedType(t.spelling, t.typ.String())
	}
	return f.err == nil
}
