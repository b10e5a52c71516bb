package kerneltest

import (
	"math/rand/v2"

	"github.com/sluice/sluice/internal/format/quant"
)

// draws holds the large random arrays of one case. Its rigs, which run one after another, all ask for the same.
type draws map[draw]drawn

// A draw is all that decides a random array.
type draw struct {
	from      rand.PCG
	n         int
	deviation float32    // of normal values
	weights   bool       // and not normal values
	t         quant.Type // of weights
}

type drawn struct {
	data []byte
	next rand.PCG
}

// once returns what f does, and leaves the rig's generator where f does. Nobody may change the result.
func (r *Rig) once(key draw, f func() []byte) []byte {
	if r.drawn == nil {
		return f()
	}
	key.from = *r.source
	d, ok := r.drawn[key]
	if !ok {
		d.data = f()
		d.next = *r.source
		r.drawn[key] = d
	}
	*r.source = d.next
	return d.data
}

// weights returns a random matrix, whose type is t unless the rig joins it.
func (r *Rig) weights(t quant.Type, rows, cols int) (kind quant.Type, blocks, scales []byte) {
	blocks = r.once(draw{n: rows * cols, weights: true, t: t}, func() []byte { return quant.Random(t, rows*cols, r.rng) })
	scales = quant.RandomScales(t, rows, cols, r.rng)
	if r.joins && quant.Apart(t) {
		return quant.Joined(t), join(t, rows, cols, blocks, scales), nil
	}
	return t, blocks, scales
}
