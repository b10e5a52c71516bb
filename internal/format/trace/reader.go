package trace

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/pkg/errors"
)

// maxBlank is how many empty lines may come in a row. A small file can unzip to billions.
const maxBlank = 1000

// A Reader reads a trace a token at a time, in a few megabytes of memory at most.
type Reader struct {
	Header
	lines *bufio.Scanner
	line  int
	ids   []int32
}

// A Token is the experts that one token chose.
type Token struct {
	IDs   []int32 // TopK distinct experts for each layer, layer 0 first
	First bool    // it starts a sequence
}

// NewReader reads the header of a trace, gzipped or plain.
func NewReader(r io.Reader) (*Reader, error) {
	buffered := bufio.NewReader(r)
	r = buffered
	if magic, _ := buffered.Peek(2); string(magic) == "\x1f\x8b" { // an error comes again below
		var err error
		if r, err = gzip.NewReader(buffered); err != nil {
			return nil, errors.Wrap(err, "unzipping the trace")
		}
	}
	t := &Reader{lines: bufio.NewScanner(r)}
	t.lines.Buffer(nil, maxLine)
	text, err := t.scan()
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	h, first := &t.Header, strings.TrimPrefix(string(text), "\ufeff")
	if _, err := fmt.Sscanf(first, "# model=%s layers=%d experts=%d topk=%d", &h.Model, &h.Layers, &h.Experts, &h.TopK); err != nil {
		return nil, errors.Errorf(`a trace starts with "# model=NAME layers=L experts=E topk=K", not %.60q`, first)
	}
	if err := h.check(); err != nil {
		return nil, err
	}
	return t, nil
}

// Next returns the next token, whose IDs the call after it overwrites, or io.EOF after the last.
func (r *Reader) Next() (Token, error) {
	for blank := range maxBlank + 1 {
		text, err := r.scan()
		if err != nil {
			return Token{}, err
		}
		if len(text) == 0 {
			continue
		}
		first := blank > 0 || r.ids == nil
		if err := r.parse(text); err != nil {
			return Token{}, errors.Wrapf(err, "line %d of the trace", r.line)
		}
		return Token{IDs: r.ids, First: first}, nil
	}
	return Token{}, errors.Errorf("line %d of the trace: more than %d empty lines in a row", r.line, maxBlank)
}

func (r *Reader) scan() ([]byte, error) {
	r.line++
	more := r.lines.Scan()
	if err := r.lines.Err(); err != nil { // checked first, as a file cut short ends in half a line
		return nil, errors.Wrapf(err, "reading line %d of the trace", r.line)
	}
	if !more {
		return nil, io.EOF
	}
	return bytes.TrimSpace(r.lines.Bytes()), nil
}

func (r *Reader) parse(text []byte) error {
	r.ids = r.ids[:0]
	for field := range bytes.FieldsSeq(text) {
		id, err := strconv.ParseInt(string(field), 10, 32)
		if err != nil {
			return errors.Errorf("%.20q is not an expert id", field)
		}
		r.ids = append(r.ids, int32(id))
	}
	return r.checkToken(r.ids)
}
