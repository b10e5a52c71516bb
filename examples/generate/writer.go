package main

import (
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"github.com/sluice/sluice/examples/internal/cli"
	"github.com/sluice/sluice/examples/llm/engine"
)

// A writer shows a reply as it comes: its text or, without a tokenizer, its ids on standard output, and
// its reasoning on standard error. That is like a progress bar, so errors in writing it are dropped.
type writer struct {
	out, aside   lineWriter
	numbers, dim bool
	opening      string // comes before the reply, once the prompt has been read
	reasoning    bool
}

func (s *session) newWriter() *writer {
	tok, _ := s.files.Tokenizer()
	w := &writer{out: lineWriter{to: s.Out}, aside: lineWriter{to: s.Err}, numbers: tok == nil}
	if w.dim = cli.IsTerminal(s.Err) && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"; s.json {
		w.out.to, w.aside.to = io.Discard, io.Discard
	}
	return w
}

func (w *writer) write(out engine.Output) error {
	if out.Reasoning != "" {
		w.reason(out.Reasoning)
	}
	text := w.opening + out.Text
	if w.opening = ""; w.numbers && out.Token != nil && !out.Token.End {
		text += strconv.Itoa(out.Token.ID) + " "
	}
	if text != "" {
		w.endReasoning()
	}
	return w.out.write("%s", text)
}

func (w *writer) reason(text string) {
	if !w.reasoning {
		w.reasoning, text = true, "[reasoning]\n"+text
	}
	format := "%s"
	if w.dim {
		format = "\x1b[2m%s\x1b[0m"
	}
	_ = w.aside.write(format, text)
}

func (w *writer) endReasoning() {
	if w.reasoning {
		_ = w.aside.endLine()
		w.reason("[end of reasoning]\n\n")
		w.reasoning = false
	}
}

func (w *writer) end() error {
	w.endReasoning()
	return w.out.endLine()
}

// A lineWriter knows whether its last line is unfinished.
type lineWriter struct {
	to      io.Writer
	midLine bool
}

func (w *lineWriter) write(format, text string) error {
	if text == "" {
		return nil
	}
	w.midLine = !strings.HasSuffix(text, "\n")
	_, err := fmt.Fprintf(w.to, format, text)
	return err
}

func (w *lineWriter) endLine() error {
	if !w.midLine {
		return nil
	}
	return w.write("%s", "\n")
}
