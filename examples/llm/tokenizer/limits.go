package tokenizer

import "github.com/pkg/errors"

// Limits on what a file may ask for. The largest published vocabularies have 262,144 tokens and about
// 515,000 merges.
const (
	maxTokens     = 3 << 17
	maxMerges     = 5 << 17
	maxAdded      = 1 << 15
	maxListed     = 1 << 10 // end tokens, or chat templates
	maxTokenBytes = 1 << 10 // of one that is added, or that merges by score
	maxAllBytes   = 8 << 20 // of all tokens
	maxAddedBytes = 1 << 20 // of all that are added: each byte is a node of a trie
)

// check finds what is wrong with s, as far as that takes no memory.
func (s *spec) check() error {
	switch {
	case len(s.tokens) == 0 || len(s.tokens) > maxTokens:
		return errors.Errorf("a vocabulary of %d tokens is outside the limits of 1 to %d", len(s.tokens), maxTokens)
	case len(s.added) > maxAdded:
		return errors.Errorf("%d added tokens exceed the limit of %d", len(s.added), maxAdded)
	case s.scores != nil && len(s.scores) != len(s.tokens):
		return errors.Errorf("%d scores for %d tokens", len(s.scores), len(s.tokens))
	}
	for _, id := range s.start {
		if id < 0 || id >= len(s.tokens) {
			return errors.Errorf("start token %d is outside the vocabulary of %d", id, len(s.tokens))
		}
	}
	return s.checkLengths()
}

func (s *spec) checkLengths() error {
	var all, added int
	for id, token := range s.tokens {
		if all += len(token); s.scores != nil && len(token) > maxTokenBytes {
			return errors.Errorf("token %d has %d bytes, over the limit of %d", id, len(token), maxTokenBytes)
		}
	}
	for _, a := range s.added {
		if added += len(a.text); len(a.text) > maxTokenBytes {
			return errors.Errorf("added token %d has %d bytes, over the limit of %d", a.id, len(a.text), maxTokenBytes)
		}
	}
	switch {
	case all > maxAllBytes:
		return errors.Errorf("the tokens have %d bytes, over the limit of %d", all, maxAllBytes)
	case added > maxAddedBytes:
		return errors.Errorf("the added tokens have %d bytes, over the limit of %d", added, maxAddedBytes)
	}
	return nil
}
