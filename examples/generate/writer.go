package main

import (
	"io"
	"strconv"
	"strings"

	"github.com/sluice/sluice/examples/llm/tokenizer"
)

// A writer streams a turn's tokens as text or, without a tokenizer, as numbers.
type writer struct {
	out     io.Writer
	decoder *tokenizer.Decoder
	text    *strings.Builder
	midLine bool
}

// newWriter returns a writer for the text that follows the ids in before.
func (s *session) newWriter(t *turn, before []int) *writer {
	w := &writer{out: s.Out, text: &t.text}
	if s.json {
		w.out = io.Discard
	}
	if s.tok != nil {
		w.decoder = s.tok.NewDecoder(before)
	}
	return w
}

func (w *writer) token(id int) error {
	if w.decoder == nil {
		return w.show(strconv.Itoa(id) + " ")
	}
	return w.add(w.decoder.Add(id))
}

func (w *writer) add(text string) error {
	w.text.WriteString(text)
	return w.show(text)
}

// show prints what need not be part of the turn's text.
func (w *writer) show(text string) error {
	if text == "" {
		return nil
	}
	w.midLine = !strings.HasSuffix(text, "\n")
	_, err := io.WriteString(w.out, text)
	return err
}

func (w *writer) end() (err error) {
	if w.decoder != nil {
		err = w.add(w.decoder.Flush())
	}
	if err == nil && w.midLine {
		err = w.show("\n")
	}
	return err
}
