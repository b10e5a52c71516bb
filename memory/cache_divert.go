package memory

// Divert takes the last of the misses off the lease's list, for the caller to compute on the CPU.
// It returns that expert and the bytes of its parts, which lie in a mapped file: read them only under
// [runtime/debug.SetPanicOnFault], and before Release. The expert still travels, for later tokens.
//
// The caller asks again after each expert, until parts is nil. So the CPU works from one end of the
// list while the link works from the other, and they meet wherever their speeds have it. Only an
// expert of a pinned file can be diverted. The lease should come from a Divertible [Request].
func (l *Lease) Divert() (expert int, parts [][]byte, err error) {
	last := len(l.misses) - 1
	if l.ended {
		return 0, nil, errLeaseEnded
	}
	if last < 0 {
		return 0, nil, nil
	}
	c, j, expert := l.cache, l.journeys[last], l.misses[last].Expert
	if parts = c.mappedParts(ExpertKey{j.layer, expert}); parts == nil {
		return 0, nil, nil
	}
	// The link keeps an expert that it has begun, as it has once the copies ahead of it have landed.
	if begun, err := (tick{j.written.clock, j.written.n - 1}).poll(); begun || err != nil {
		return 0, nil, err
	}
	l.misses, l.journeys = l.misses[:last], l.journeys[:last]
	c.diverted.Add(1)
	return expert, parts, nil
}

// mappedParts returns an expert's parts, if each lies in one piece of a pinned file.
func (c *ExpertCache) mappedParts(k ExpertKey) [][]byte {
	layout := c.layers[k.Layer].Slot.parts
	parts := make([][]byte, len(layout))
	for i, part := range layout {
		if runs := c.host.files.runs(k, i, len(layout)); len(runs) == 1 {
			parts[i] = runs[0].Bytes
		} else if part.size > 0 {
			return nil
		}
	}
	return parts
}
