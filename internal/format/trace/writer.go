package trace

import (
	"cmp"
	"compress/gzip"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/pkg/errors"
)

// A Writer writes a trace. It belongs to one goroutine at a time.
type Writer struct {
	header  Header
	zip     *gzip.Writer
	line    []byte
	started bool  // a token has been written
	broken  bool  // the next token starts a sequence
	err     error // of the header or the output; every later call returns it
}

// NewWriter starts a trace. White space in the model's name becomes hyphens, and a long name is cut
// short. A bad header is reported by the first call that follows.
func NewWriter(w io.Writer, h Header) *Writer {
	t := &Writer{header: h, err: h.check()}
	t.zip, _ = gzip.NewWriterLevel(w, gzip.BestSpeed) // only a bad level fails
	name := cmp.Or(strings.Join(strings.Fields(h.Model), "-"), "unnamed")
	t.write(fmt.Appendf(nil, "# model=%.*s layers=%d experts=%d topk=%d\n", maxName, name, h.Layers, h.Experts, h.TopK))
	return t
}

// Token writes the experts that one token chose: TopK for each layer, layer 0 first. A token that
// does not fit the header is refused, and the trace stays good.
func (w *Writer) Token(ids []int32) error {
	if w.err != nil {
		return w.err
	}
	if err := w.header.checkToken(ids); err != nil {
		return err
	}
	w.line = w.line[:0]
	if w.broken {
		w.line = append(w.line, '\n')
	}
	for _, id := range ids {
		w.line = append(strconv.AppendInt(w.line, int64(id), 10), ' ')
	}
	w.line[len(w.line)-1] = '\n'
	w.started, w.broken = true, false
	w.write(w.line)
	return w.err
}

// Break ends a sequence. It leaves no mark unless tokens come both before and after it.
func (w *Writer) Break() error {
	w.broken = w.started
	return w.err
}

// Close completes the trace. It does not close the underlying writer.
func (w *Writer) Close() error {
	if w.err == nil {
		w.err = errors.Wrap(w.zip.Close(), "writing the trace")
	}
	return w.err
}

func (w *Writer) write(text []byte) {
	if w.err == nil {
		_, err := w.zip.Write(text)
		w.err = errors.Wrap(err, "writing the trace")
	}
}
