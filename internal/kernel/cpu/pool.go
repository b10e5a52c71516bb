package cpu

import "github.com/sluice/sluice/internal/kernel"

// pool has each task take some channels of a span through its rows, in place in the state.
func (l launch) pool(op *kernel.Pool) {
	ranges(l, op, op.Batch.Count*op.Dim, op.Batch.Rows*op.Halves()*expCost, func(l launch, op *kernel.Pool, lo, hi, _ int) {
		for i := lo / op.Dim; i*op.Dim < hi; i++ {
			l.poolChannels(op, &l.spans(op.Batch)[i], max(lo-i*op.Dim, 0), min(hi-i*op.Dim, op.Dim))
		}
	})
}

func (l launch) poolChannels(op *kernel.Pool, s *kernel.Span, lo, hi int) {
	width, end := op.Halves()*op.Dim, int(s.First+s.Rows)
	values, gates, bias := l.grid(op.Values, end, width), l.grid(op.Gates, end, width), l.grid(op.Bias, op.GroupSize, width)
	means := view[kernel.Mean](l.host, s.After.Add(op.Offset), width)
	for at := 0; at < width; at += op.Dim {
		if clear(means[at+lo : at+hi]); s.Past > 0 {
			copy(means[at+lo:at+hi], view[kernel.Mean](l.host, s.Before.Add(op.Offset), width)[at+lo:])
		}
	}
	own := width - op.Dim // where the half starts that a group takes of its own rows
	for t := int(s.First); t < end; t++ {
		place := (t + int(s.Past-s.First)) % op.GroupSize
		v, g, b, out := values.row(t), gates.row(t), bias.row(place), l.grid(op.Out, end, op.Dim).row(t)
		for c := lo; c < hi; c++ {
			var next kernel.Mean
			if op.Overlap {
				next = including(means[op.Dim+c], v[c], g[c]+b[c])
			}
			mean := including(means[c], v[own+c], g[own+c]+b[own+c])
			if out[c] = 0; place == op.GroupSize-1 {
				out[c], mean, next = mean.Sum/mean.Total, next, kernel.Mean{}
			}
			if means[c] = mean; op.Overlap {
				means[op.Dim+c] = next
			}
		}
	}
}

func including(m kernel.Mean, value, gate float32) kernel.Mean {
	if m.Total == 0 {
		return kernel.Mean{Peak: gate, Total: 1, Sum: value}
	}
	if gate > m.Peak {
		fade := exp(m.Peak - gate)
		return kernel.Mean{Peak: gate, Total: m.Total*fade + 1, Sum: m.Sum*fade + value}
	}
	weight := exp(gate - m.Peak)
	return kernel.Mean{Peak: m.Peak, Total: m.Total + weight, Sum: m.Sum + weight*value}
}
