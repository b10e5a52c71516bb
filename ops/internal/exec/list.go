package exec

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// A List takes the work of a graph's ops, in order. A [Queue] launches it as it comes, and the list
// of [Replay] keeps it for run after run. Errors stick, as in a [Run].
type List interface {
	// Alloc returns n bytes with undefined contents, and one reference to them.
	Alloc(n int) *Buffer
	// Ptr returns a buffer's address, which is good until the next Settle.
	Ptr(*Buffer) device.Ptr
	// Push appends an operation.
	Push(kernel.Op)
	// Input is Alloc for bytes that start with what get returns. Each run calls get, with their
	// address, before the work that follows.
	Input(n int, get func(r *Run, at device.Ptr) []byte) *Buffer
	// Hold is Ptr for an address that is good to the end of the run.
	Hold(*Buffer) device.Ptr
	// Output has each run copy a buffer, after the work so far, to the n bytes that room returns.
	Output(b *Buffer, n int, room func() []byte)
	// Settle marks the end of an op, where no addresses are in the caller's hands.
	Settle()

	Fail(error)
	Err() error

	// floats returns room for n float32 or int32 values, until the next Settle.
	floats(n int) device.Ptr
	// input returns n bytes that last until the next Settle, and that each run has fill write.
	input(n int, fill func(r *Run, dst []byte)) device.Ptr
	// stageIDs gives a new pass the memory for its ids, and await appends it.
	stageIDs(*pass)
	await(*pass)
}

// A Range is consecutive rows of one kind.
type Range struct {
	First, Count int
	Decode       bool // they are being decoded, and are no prompt
}

// Rows says of what kind each row of a value is. Its ranges are in order, and leave none out.
type Rows []Range

// Uniform returns n rows of one kind.
func Uniform(n int, decode bool) Rows { return Rows{{Count: n, Decode: decode}} }

// Append returns the rows with n more.
func (rows Rows) Append(n int, decode bool) Rows {
	if last := len(rows) - 1; last >= 0 && rows[last].Decode == decode {
		rows[last].Count += n
		return rows
	}
	return append(rows, Range{rows.Len(), n, decode})
}

// Len returns how many rows there are.
func (rows Rows) Len() int {
	if len(rows) == 0 {
		return 0
	}
	return rows[len(rows)-1].First + rows[len(rows)-1].Count
}

// Prompt returns how many of the rows are not being decoded.
func (rows Rows) Prompt() (n int) {
	for _, r := range rows {
		if !r.Decode {
			n += r.Count
		}
	}
	return n
}

// start returns the address of the range's first row, in an array of float32 of that width.
func (r Range) start(p device.Ptr, width int) device.Ptr { return p.Add(4 * r.First * width) }

// MoE lists a layer's output for x.
func MoE(l List, layer *Layer, x, out device.Ptr, rows Rows, c Choice) {
	combine := &kernel.Combine{Out: out, Tokens: rows.Len(), TopK: layer.Routing.TopK, Width: layer.Hidden}
	s := layer.shared
	if s != nil && (s.adapters.present() || s.gate.Adapted()) { // which may have to be uploaded
		s.list(l, x, rows, layer.exact, combine)
		s = nil
	}
	var p *pass
	if layer.Routing.Experts > 0 {
		p = newPass(l, layer, x, rows, c)
		p.results = l.floats(rows.Len() * layer.Routing.TopK * layer.Hidden)
		combine.Results, combine.Weights = p.results, p.weights
	}
	if s != nil {
		s.list(l, x, rows, layer.exact, combine)
	}
	if p != nil {
		l.await(p)
	}
	l.Push(combine)
}

// list lists the shared expert and its gate, as operands of a combine.
func (s *shared) list(l List, x device.Ptr, rows Rows, exact bool, combine *kernel.Combine) {
	combine.Shared = l.floats(rows.Len() * combine.Width)
	if s.adapters.present() {
		s.network(l, exact).forward(l, x, combine.Shared, rows)
	} else {
		for _, r := range rows {
			l.Push(&kernel.Experts{
				FFN: &s.ffn, Groups: []kernel.Group{{Slot: s.slot, Count: r.Count}},
				X: r.start(x, combine.Width), Out: r.start(combine.Shared, combine.Width),
				Tokens: r.Count, TopK: 1, Exact: exact, Decode: r.Decode,
			})
		}
	}
	if s.gate.Data != 0 {
		combine.SharedGate = project(l, s.gate, x, rows)
	}
}
