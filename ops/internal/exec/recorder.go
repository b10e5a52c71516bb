package exec

import (
	"io"
	"sync"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/trace"
)

// A route is the experts that some tokens chose in one layer. With no layer, it marks the start of
// a sequence.
type route struct {
	layer *Layer
	ids   []int32
}

// A Recorder writes a routing trace: a line for each token that has been through every layer.
// The nil Recorder writes nothing.
type Recorder struct {
	mu      sync.Mutex
	out     io.Writer
	header  trace.Header
	writer  *trace.Writer // nil until the first line
	waiting [][]int32     // for each layer, ids of tokens that another layer has yet to see
}

// NewRecorder returns a Recorder that writes to w.
func NewRecorder(w io.Writer, model string) *Recorder {
	return &Recorder{out: w, header: trace.Header{Model: model}}
}

// StartSequence records that the run's tokens do not continue those before them.
func StartSequence(r *Run) {
	if r.core.cfg.Recorder != nil {
		r.routes = append([]route{{}}, r.routes...)
	}
}

// accepts reports why the trace cannot hold l's routing, if it cannot.
func (t *Recorder) accepts(l *Layer) error {
	if t == nil {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	switch h := t.header; {
	case t.writer != nil:
		return errors.New("a routing trace needs all layers loaded before the first run")
	case h.Layers > 0 && (h.Experts != l.Routing.Experts || h.TopK != l.Routing.TopK):
		return errors.Errorf("a routing trace cannot mix layers that choose %d of %d experts and %d of %d",
			h.TopK, h.Experts, l.Routing.TopK, l.Routing.Experts)
	}
	return nil
}

func (t *Recorder) register(l *Layer) {
	if t == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.header.Experts, t.header.TopK = l.Routing.Experts, l.Routing.TopK
	t.header.Layers++
	t.waiting = append(t.waiting, nil)
}

// add records one run's routes.
func (t *Recorder) add(routes []route) error {
	if t == nil || len(routes) == 0 {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, r := range routes {
		if r.layer != nil {
			t.waiting[r.layer.index] = append(t.waiting[r.layer.index], r.ids...)
		} else if t.writer != nil {
			if err := t.writer.Break(); err != nil {
				return errors.Wrap(err, "writing the routing trace")
			}
		}
	}
	for line := t.next(); line != nil; line = t.next() {
		if t.writer == nil {
			t.writer = trace.NewWriter(t.out, t.header)
		}
		if err := t.writer.Token(line); err != nil {
			return errors.Wrap(err, "writing the routing trace")
		}
	}
	return nil
}

// next removes and returns the oldest token's ids, if every layer has seen it.
func (t *Recorder) next() (line []int32) {
	k := t.header.TopK
	for _, ids := range t.waiting {
		if len(ids) < k {
			return nil
		}
		line = append(line, ids[:k]...)
	}
	for i := range t.waiting {
		t.waiting[i] = t.waiting[i][k:]
	}
	return line
}

func (t *Recorder) close() error {
	if t == nil {
		return nil
	}
	if t.writer != nil {
		if err := t.writer.Close(); err != nil {
			return errors.Wrap(err, "writing the routing trace")
		}
	}
	for i, ids := range t.waiting {
		if len(ids) > 0 {
			return errors.Errorf("the routing trace lacks %d tokens that went through layer %d but not through all", len(ids)/t.header.TopK, i)
		}
	}
	return nil
}
