package tokenizer

import "github.com/pkg/errors"

// Limits on what the size of a file does not bound.
const (
	maxTokens     = 1 << 22 // one large id would allocate a table up to it
	maxAdded      = 1 << 15 // each may need two of the stand-ins that quoting has
	maxTokenBytes = 1 << 10 // of one that is added, or that merges by score: either takes quadratic time
)

func (s *spec) check() error {
	switch {
	case len(s.tokens) == 0:
		return errors.New("the vocabulary is empty")
	case s.scores != nil && len(s.scores) != len(s.tokens):
		return errors.Errorf("%d scores for %d tokens", len(s.scores), len(s.tokens))
	case len(s.added) > maxAdded:
		return errors.Errorf("%d added tokens exceed the limit of %d", len(s.added), maxAdded)
	}
	for _, id := range s.start {
		if id < 0 || id >= len(s.tokens) {
			return errors.Errorf("start token %d is outside the vocabulary of %d", id, len(s.tokens))
		}
	}
	for id := range s.scores {
		if n := len(s.tokens[id]); n > maxTokenBytes {
			return errors.Errorf("token %d has %d bytes, over the limit of %d", id, n, maxTokenBytes)
		}
	}
	for _, a := range s.added {
		if len(a.text) > maxTokenBytes {
			return errors.Errorf("added token %d has %d bytes, over the limit of %d", a.id, len(a.text), maxTokenBytes)
		}
	}
	return nil
}
