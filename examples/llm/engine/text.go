package engine

import (
	"slices"
	"strings"

	"github.com/sluice/sluice/examples/llm/chat"
	"github.com/sluice/sluice/examples/llm/tokenizer"
)

// A text turns one reply's tokens into outputs.
type text struct {
	parser  *chat.Parser       // in a conversation, or else
	decoder *tokenizer.Decoder // if there is a tokenizer
	stopper stopper
}

func newText(f *Files, p Prompt, stops []string) *text {
	t := &text{stopper: stopper{stops: stops}}
	if p.template != nil {
		t.parser = p.template.NewParser(p.rendered)
	} else if f.tok != nil {
		t.decoder = f.tok.NewDecoder(p.IDs)
	}
	return t
}

func (t *text) add(token *Token) Output {
	var d chat.Delta
	switch {
	case token.End:
	case t.parser != nil:
		d = t.parser.Add(token.ID)
	case t.decoder != nil:
		d.Content = t.decoder.Add(token.ID)
	}
	return t.output(d)
}

// end returns what was held back.
func (t *text) end() Output {
	var d chat.Delta
	switch {
	case t.stopped():
	case t.parser != nil:
		d = t.parser.End()
	case t.decoder != nil:
		d.Content = t.decoder.Flush()
	}
	out := t.output(d)
	out.Text += t.stopper.held
	return out
}

func (t *text) output(d chat.Delta) Output {
	return Output{Text: t.stopper.add(d.Content), Reasoning: d.Reasoning, ToolCalls: d.ToolCalls}
}

func (t *text) stopped() bool { return t.stopper.found }

// A stopper cuts a text at the stop string that is complete first, however the text is split.
type stopper struct {
	stops []string
	held  string // may be the start of one
	found bool
}

// add returns the text that is now known to come before any stop string.
func (s *stopper) add(more string) string {
	text := s.held + more
	start, end := 0, len(text)+1
	for _, stop := range s.stops {
		if i := strings.Index(text, stop); i >= 0 && (i+len(stop) < end || i+len(stop) == end && i < start) {
			start, end, s.found = i, i+len(stop), true
		}
	}
	if s.found {
		s.held = ""
		return text[:start]
	}
	safe := 0
	for safe < len(text) && !slices.ContainsFunc(s.stops, func(stop string) bool { return strings.HasPrefix(stop, text[safe:]) }) {
		safe++
	}
	s.held = text[safe:]
	return text[:safe]
}
