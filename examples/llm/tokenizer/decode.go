package tokenizer

import (
	"bytes"
	"slices"
	"strings"
	"unicode/utf8"
)

// Decode returns exactly the bytes that ids stand for, control tokens included,
// less the space that encoding puts before a text in some schemes. The result
// is not valid UTF-8 if ids end inside a character. An id outside the
// vocabulary stands for nothing.
func (t *Tokenizer) Decode(ids []int) string {
	d := t.NewDecoder(nil)
	for _, id := range ids {
		d.take(id)
	}
	return string(d.pending)
}

// A Decoder turns ids into text as they arrive. Whatever it returns is valid
// UTF-8: it holds back the start of a character until the rest has come, and
// gives U+FFFD for bytes that can never form one.
type Decoder struct {
	vocab     *vocabulary
	dropSpace bool // the text has yet to start, with the space that encoding adds
	pending   []byte
}

// NewDecoder returns a decoder for the ids that follow before, which is nil at
// the start of a text.
func (t *Tokenizer) NewDecoder(before []int) *Decoder {
	started := slices.ContainsFunc(before, func(id int) bool { return !t.IsControl(id) })
	return &Decoder{vocab: t.vocab, dropSpace: t.addsSpace && !started}
}

func (d *Decoder) take(id int) {
	start := len(d.pending)
	d.pending = d.vocab.appendText(d.pending, id)
	if d.dropSpace && !d.vocab.control[id] {
		d.pending = append(d.pending[:start], bytes.TrimPrefix(d.pending[start:], []byte(" "))...)
		d.dropSpace = false
	}
}

// Add returns the characters that id completes.
func (d *Decoder) Add(id int) string {
	d.take(id)
	var text strings.Builder
	rest := d.pending
	for utf8.FullRune(rest) {
		r, size := utf8.DecodeRune(rest)
		for r == utf8.RuneError && size < len(rest) && !utf8.FullRune(rest[:size+1]) {
			size++ // one U+FFFD for all of a character that was broken off
		}
		text.WriteRune(r)
		rest = rest[size:]
	}
	d.pending = append(d.pending[:0], rest...)
	return text.String()
}

// Flush ends the text. It returns U+FFFD if a character is left unfinished.
func (d *Decoder) Flush() string {
	if len(d.pending) == 0 {
		return ""
	}
	d.pending = d.pending[:0]
	return string(utf8.RuneError)
}
