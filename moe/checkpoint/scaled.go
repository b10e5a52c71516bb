package checkpoint

import (
	"maps"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/format/safetensors"
)

// In a folder that is quantised by "fp8", a matrix may be a tensor of codes and a tensor of scales:
// E4M3 with a scale for each tile, or DeepSeek's FP4, two to a byte, with an exponent for each 32.
// This file makes each such pair one tensor, whose rows are put together as they are read.

// A storedTensor is a tensor of safetensors, as its file has it.
type storedTensor struct {
	safetensors.Tensor
	file *file
}

func (t storedTensor) place() place { return place{file: t.file, offset: t.Offset} }

// A pairing gathers codes and scales, which may lie in different shards.
type pairing struct {
	tile   [2]int // the rows and columns that share a scale
	codes  []*tensor
	stored map[string]storedTensor // the codes, by their spelling
	scales map[string]storedTensor // by the spelling of their codes
}

func newPairing(config object) (*pairing, error) {
	p := &pairing{tile: [2]int{128, 128}, stored: map[string]storedTensor{}, scales: map[string]storedTensor{}}
	const key = "weight_block_size"
	scheme, _ := config.child("quantization_config")
	if !scheme.Has(key) {
		return p, nil
	}
	tile, err := scheme.Ints(key)
	if err != nil || len(tile) != 2 || min(tile[0], tile[1]) < 1 || max(tile[0], tile[1]) > maxSize {
		return nil, errors.Errorf("%s must be two sizes from 1 to %d", scheme.spell(key), maxSize)
	}
	p.tile = [2]int(tile)
	return p, nil
}

// take keeps t if it is codes or scales, and reports whether it was. Name is its canonical one.
func (p *pairing) take(name string, t storedTensor) bool {
	if t.DType == safetensors.E4M3 || t.DType == safetensors.I8 {
		p.codes, p.stored[t.Name] = append(p.codes, &tensor{name: name, spelling: t.Name}), t
		return true
	}
	if module, ok := strings.CutSuffix(t.Name, ".scale"); ok && len(t.Shape) >= 2 {
		p.scales[module+weight] = t
		return true
	}
	codes, ok := strings.CutSuffix(t.Name, "_scale_inv")
	if ok {
		p.scales[codes] = t
	}
	return ok
}

// addTo adds a tensor to the table for each pair.
func (p *pairing) addTo(tensors *table) error {
	for _, t := range p.codes {
		codes := p.stored[t.spelling]
		scales, ok := p.scales[t.spelling]
		delete(p.scales, t.spelling)
		switch {
		case !ok:
			return errors.Wrapf(ErrUnsupported, "tensor %q has type %s, and no scales beside it", t.spelling, codes.DType)
		case len(codes.Shape) < 2 || slices.Contains(codes.Shape, 0):
			return errors.Errorf("tensor %q has scales, but its shape %v is not that of a matrix", t.spelling, codes.Shape)
		}
		join := p.joinFP8
		if codes.DType == safetensors.I8 {
			join = joinFP4
		}
		t.shape, t.place = slices.Clone(codes.Shape), place{file: codes.file, joined: &joined{scales: scales.file}}
		if err := join(t, codes, scales); err != nil {
			return err
		}
		if err := tensors.add(t); err != nil {
			return err
		}
	}
	if len(p.scales) > 0 {
		codes := slices.Min(slices.Collect(maps.Keys(p.scales)))
		return errors.Errorf("tensor %q scales %q, which is missing or is neither FP8 nor FP4", p.scales[codes].Name, codes)
	}
	return nil
}

// joined is the bytes of a tensor that is made from codes and scales.
type joined struct {
	converted
	scales *file
}

// checkScales fails unless there is one scale for each tile of each of t's matrices.
func checkScales(t *tensor, scales storedTensor, tile [2]int) error {
	want := slices.Clone(t.shape)
	for i, size := range tile {
		side := &want[len(want)-2+i]
		*side = (*side + size - 1) / size
	}
	if !slices.Equal(squeeze(scales.Shape), squeeze(want)) {
		return errors.Errorf("tensor %q has shape %v, but %v values in tiles of %d×%d call for %v",
			scales.Name, scales.Shape, t.shape, tile[0], tile[1], want)
	}
	return nil
}

func joinFP4(t *tensor, codes, exponents storedTensor) error {
	if exponents.DType != safetensors.E8M0 {
		return errors.Wrapf(ErrUnsupported, "tensor %q has type %s, with scales of type %s", codes.Name, codes.DType, exponents.DType)
	}
	cols := &t.shape[len(t.shape)-1]
	if *cols *= 2; *cols%quant.GroupValues != 0 {
		return errors.Errorf("tensor %q has rows of %d values, which are not whole FP4 blocks of %d", codes.Name, *cols, quant.GroupValues)
	}
	only := func(t storedTensor) verbatim { return func(int) place { return t.place() } }
	t.typ, t.joined.converted = quant.MXFP4, joinedMXFP4(only(codes), only(exponents), selection{step: 1}, *cols/quant.GroupValues)
	return checkScales(t, exponents, [2]int{1, quant.GroupValues})
}

func (p *pairing) joinFP8(t *tensor, codes, scales storedTensor) error {
	m := fp8{codes: codes.place(), scales: scales.place(), tile: p.tile, rows: t.shape[len(t.shape)-2], cols: t.shape[len(t.shape)-1]}
	var float bool
	if m.scaleType, float = hubTypes[scales.DType]; !float && scales.DType != safetensors.E8M0 {
		return unsupportedType(scales.Name, string(scales.DType))
	}
	m.exponents = !float
	if m.typ = quant.F8_BLOCK; m.cols%fp8Values != 0 || m.tile[1]%fp8Values != 0 {
		m.typ = quant.F32
	}
	t.typ, t.joined.converted = m.typ, converted{quant.Size(m.typ, m.cols), m.fill}
	return checkScales(t, scales, m.tile)
}
