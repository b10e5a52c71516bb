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
// This file makes each such pair one joined tensor.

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
		j, err := join(codes, scales)
		if err != nil {
			return err
		}
		t.shape = append(slices.Clone(codes.Shape[:len(codes.Shape)-1]), j.cols)
		if err := checkScales(t, scales, j.tile); err != nil {
			return err
		}
		t.join(j)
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

// checkScales fails unless there is one scale for each tile of each of t's matrices.
func checkScales(t *tensor, scales storedTensor, tile [2]int) error {
	want := slices.Clone(t.shape)
	for i, size := range tile {
		side := &want[len(want)-2+i]
		*side = tiles(*side, size)
	}
	if !slices.Equal(squeeze(scales.Shape), squeeze(want)) {
		return errors.Errorf("tensor %q has shape %v, but %v values in tiles of %d×%d call for %v",
			scales.Name, scales.Shape, t.shape, tile[0], tile[1], want)
	}
	return nil
}

func joinFP4(codes, exponents storedTensor) (*joined, error) {
	j := newJoined(quant.MXFP4_APART, codes, exponents, [2]int{1, quant.GroupValues})
	switch j.cols *= 2; {
	case !j.exponents:
		return nil, errors.Wrapf(ErrUnsupported, "tensor %q has type %s, with scales of type %s", codes.Name, codes.DType, exponents.DType)
	case j.cols%quant.GroupValues != 0:
		return nil, errors.Errorf("tensor %q has rows of %d values, which are not whole FP4 blocks of %d", codes.Name, j.cols, quant.GroupValues)
	}
	return j, nil
}

func (p *pairing) joinFP8(codes, scales storedTensor) (*joined, error) {
	j := newJoined(quant.F8_APART, codes, scales, p.tile)
	var float bool
	if j.scaleType, float = hubTypes[scales.DType]; !float && !j.exponents {
		return nil, unsupportedType(scales.Name, string(scales.DType))
	}
	if block := quant.BlockValues(j.typ); j.cols%block != 0 || j.tile[1]%block != 0 {
		j.typ = quant.F32
	}
	return j, nil
}

func newJoined(typ quant.Type, codes, scales storedTensor, tile [2]int) *joined {
	shape := codes.Shape[len(codes.Shape)-2:]
	return &joined{
		typ: typ, blocks: codes.place(), scales: scales.place(), rows: shape[0], cols: shape[1],
		tile: tile, exponents: scales.DType == safetensors.E8M0,
	}
}
