package tokenizer

import (
	"math"
	"unicode/utf8"

	"github.com/pkg/errors"
)

// An encoder merges words into ids, in O(n log n) for a word of n bytes. It
// serves one call, and reuses its scratch from word to word.
type encoder struct {
	vocab   *vocabulary
	ids     []int
	symbols []symbol
	queue   mergeQueue
	spelled []byte
}

// A symbol is a token of the current word, linked to its living neighbours.
type symbol struct{ id, prev, next int32 }

func (e *encoder) addToken(id int) {
	if id != noToken {
		e.ids = append(e.ids, id)
	}
}

func (e *encoder) addWords(words []string) error {
	for _, word := range words {
		if id := e.whole(word); id != noToken {
			e.addToken(int(id))
			continue
		}
		if err := e.breakUp(word); err != nil {
			return err
		}
		e.mergeAll()
		for _, s := range e.symbols {
			e.addToken(int(s.id))
		}
	}
	return nil
}

// whole returns the token for all of word, if the scheme prefers it to merging.
func (e *encoder) whole(word string) int32 {
	if !e.vocab.ignoreMerges {
		return noToken
	}
	if !e.vocab.byteLevel {
		return e.vocab.ordinary(word)
	}
	e.spelled = appendSpelled(e.spelled[:0], word)
	return e.vocab.ordinary(string(e.spelled))
}

// breakUp makes the first symbols: bytes or, for SentencePiece, characters with
// bytes for those that the vocabulary lacks.
func (e *encoder) breakUp(word string) error {
	if len(word) >= math.MaxInt32 {
		return errors.Errorf("a word of %d bytes exceeds the limit of %d", len(word), math.MaxInt32-1)
	}
	e.symbols = e.symbols[:0]
	for word != "" {
		id, size := int32(noToken), 1
		if !e.vocab.byteLevel {
			_, size = utf8.DecodeRuneInString(word)
			id = e.vocab.ordinary(word[:size])
		}
		if id == noToken {
			if id, size = e.vocab.bytes[word[0]], 1; id == noToken {
				return errors.Errorf("the vocabulary has no token for byte 0x%02X of the text", word[0])
			}
		}
		at := int32(len(e.symbols))
		e.symbols = append(e.symbols, symbol{id, at - 1, at + 1})
		word = word[size:]
	}
	return nil
}

// mergeAll applies the best merge, the leftmost among equals, until none is
// left. A symbol that has been swallowed becomes noToken.
func (e *encoder) mergeAll() {
	for at := range e.symbols {
		e.offer(int32(at))
	}
	for len(e.queue) > 0 {
		c := e.queue.pop()
		if now, ok := e.pairAt(c.at); !ok || now != c.pair {
			continue // an earlier merge took one of the two
		}
		left := &e.symbols[c.at]
		right := &e.symbols[left.next]
		left.id, left.next, right.id = c.id, right.next, noToken
		if int(left.next) < len(e.symbols) {
			e.symbols[left.next].prev = c.at
		}
		e.offer(left.prev)
		e.offer(c.at)
	}
}

func (e *encoder) pairAt(at int32) (pair, bool) {
	if at < 0 || int(e.symbols[at].next) >= len(e.symbols) {
		return pair{}, false
	}
	left := e.symbols[at]
	return pair{left.id, e.symbols[left.next].id}, true
}

// offer queues the merge, if there is one, of a symbol with the next.
func (e *encoder) offer(at int32) {
	if p, ok := e.pairAt(at); ok {
		if m, ok := e.vocab.merges[p]; ok {
			e.queue.push(candidate{merge: m, pair: p, at: at})
		}
	}
}

type candidate struct {
	merge
	pair pair
	at   int32
}

func (c candidate) before(d candidate) bool {
	return c.rank < d.rank || c.rank == d.rank && c.at < d.at
}

// mergeQueue is a binary heap. container/heap would allocate for every merge.
type mergeQueue []candidate

func (q *mergeQueue) push(c candidate) {
	*q = append(*q, c)
	h, i := *q, len(*q)-1
	for ; i > 0 && c.before(h[(i-1)/2]); i = (i - 1) / 2 {
		h[i] = h[(i-1)/2]
	}
	h[i] = c
}

func (q *mergeQueue) pop() candidate {
	h, n := *q, len(*q)-1
	best, last, i := h[0], h[n], 0
	for child := 1; child < n; child = 2*i + 1 {
		if child+1 < n && h[child+1].before(h[child]) {
			child++
		}
		if !h[child].before(last) {
			break
		}
		h[i], i = h[child], child
	}
	h[i] = last
	*q = h[:n]
	return best
}
