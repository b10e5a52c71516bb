package kerneltest

import (
	"slices"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// paged returns op with a batch of the sequences. Their pages lie in one result in random order, and
// hold a random past and then garbage. Those that the window hides are null. A page starts with a row that
// belongs to some other layer.
func (r *Rig) paged(op kernel.Attention, sequences []Sequence) *kernel.Attention {
	spans, pages := spansOf(sequences), 0
	for _, s := range spans {
		first, end := visiblePages(s, op.Window)
		pages += end - first
	}
	keyWidth, valueWidth, size := op.KVHeads*op.HeadDim, op.KVHeads*op.ValueDim(), kernel.CacheBytes(r.dev.Info().Kind)
	keysAt, valuesAt := keyWidth, (1+kernel.PageTokens)*keyWidth
	pageValues := valuesAt + kernel.PageTokens*valueWidth
	b := r.alloc(pages*pageValues*size, 0)
	b.result = &result{name: "the pages", width: keyWidth, half: size == 2, tolerance: cached.withGaps()}
	if valueWidth != keyWidth {
		b.result.width = 8 // which divides both
	}

	// Cutting rows from a pool is many times faster than drawing them, which a long past needs.
	const starts = 4096
	pool := generate(starts+max(keyWidth, valueWidth), func(int) uint16 { return quant.ToHalf(float32(r.rng.NormFloat64())) })
	halves, homes := slices.Repeat([]uint16{garbage<<8 | garbage}, pages*pageValues), r.rng.Perm(pages)
	for i, s := range spans {
		first, end := visiblePages(s, op.Window)
		table := make([]device.Ptr, end)
		for page := first; page < end; page, homes = page+1, homes[1:] {
			top := homes[0] * pageValues
			table[page] = b.ptr.Add(top * size)
			for t := range min(kernel.PageTokens, int(s.Past)-page*kernel.PageTokens) {
				copy(halves[top+keysAt+t*keyWidth:][:keyWidth], pool[r.rng.IntN(starts):])
				copy(halves[top+valuesAt+t*valueWidth:][:valueWidth], pool[r.rng.IntN(starts):])
			}
		}
		spans[i].Pages = r.Bytes(cast[byte](table))
	}
	if b.result.half {
		r.write(b.ptr, cast[byte](halves))
	} else {
		r.write(b.ptr, cast[byte](widen(halves)))
	}
	op.Batch, op.Tokens, op.Offset = r.batch(spans), rowCount(sequences), keysAt*size
	return &op
}

// visiblePages returns the range of the pages that any row of a span sees.
func visiblePages(s kernel.Span, window int) (first, end int) {
	if window > 0 {
		first = max(0, int(s.Past)+1-window) / kernel.PageTokens
	}
	return first, int(s.Past+s.Rows-1)/kernel.PageTokens + 1
}
