package tokenizer

import (
	"iter"
	"strings"
	"unicode"
	"unicode/utf8"
)

// noToken stands where there is no id.
const noToken = -1

// An addedToken is found by its text, before the rest is split into words.
type addedToken struct {
	id         int
	text       string
	special    bool
	normalized bool // looked for after normalisation, not before
	singleWord bool // not found inside a word
	stripLeft  bool // takes the white space before it
	stripRight bool
}

func (a *addedToken) isControl() bool {
	return a.special || strings.ContainsFunc(a.text, func(r rune) bool {
		return !unicode.IsSpace(r) && !isWordRune(r) && r != spaceMark
	})
}

func isWordRune(r rune) bool {
	return unicode.In(r, unicode.L, unicode.M, unicode.Nd, unicode.Nl, unicode.Pc)
}

// matchers find added tokens before and after normalisation.
type matchers struct{ raw, normalized *trie }

// newMatchers returns those for plain text and those for quoted text. Quotes
// are undone before normalisation, so the latter look for every control token
// beforehand and for none afterwards.
func newMatchers(added []addedToken, normalize func(string) string) (plain, quoted matchers) {
	plain, quoted = matchers{newTrie(), newTrie()}, matchers{newTrie(), newTrie()}
	for i := range added {
		a := &added[i]
		if a.normalized {
			plain.normalized.insert(normalize(a.text), a)
		} else {
			plain.raw.insert(a.text, a)
		}
		if a.normalized && !a.isControl() {
			quoted.normalized.insert(normalize(a.text), a)
		} else {
			quoted.raw.insert(a.text, a)
		}
	}
	return plain, quoted
}

// A trie finds the leftmost, and there the longest, added token in a text.
type trie struct {
	opens [256]bool // by first byte: most text never reaches the map
	next  map[trieEdge]int32
	token []*addedToken // by node; node 0 is the root
}

type trieEdge struct{ node, label int32 }

func newTrie() *trie {
	return &trie{next: map[trieEdge]int32{}, token: []*addedToken{nil}}
}

func (t *trie) insert(text string, a *addedToken) {
	if text == "" {
		return
	}
	t.opens[text[0]] = true
	var node int32
	for i := range len(text) {
		edge := trieEdge{node, int32(text[i])}
		if node = t.next[edge]; node == 0 {
			node = int32(len(t.token))
			t.next[edge] = node
			t.token = append(t.token, nil)
		}
	}
	t.token[node] = a
}

// longest returns the longest token that text starts with, and its length.
func (t *trie) longest(text string) (found *addedToken, length int) {
	if !t.opens[text[0]] {
		return nil, 0
	}
	var node int32
	for i := range len(text) {
		if node = t.next[trieEdge{node, int32(text[i])}]; node == 0 {
			break
		}
		if a := t.token[node]; a != nil {
			found, length = a, i+1
		}
	}
	return found, length
}

// cut yields each stretch of other text, which may be empty, with the id of the
// token that follows it; the last comes with noToken.
func (t *trie) cut(text string) iter.Seq2[string, int] {
	return func(yield func(string, int) bool) {
		from := 0
		for at := 0; at < len(text); {
			a, n := t.longest(text[at:])
			if a == nil || a.singleWord && touchesWord(text[:at], text[at+n:]) {
				at += max(n, 1)
				continue
			}
			before, after := text[from:at], text[at+n:]
			if a.stripLeft {
				before = strings.TrimRightFunc(before, unicode.IsSpace)
			}
			if a.stripRight {
				after = strings.TrimLeftFunc(after, unicode.IsSpace)
			}
			if !yield(before, a.id) {
				return
			}
			at = len(text) - len(after)
			from = at
		}
		yield(text[from:], noToken)
	}
}

func touchesWord(before, after string) bool {
	left, _ := utf8.DecodeLastRuneInString(before)
	right, _ := utf8.DecodeRuneInString(after)
	return isWordRune(left) || isWordRune(right)
}
