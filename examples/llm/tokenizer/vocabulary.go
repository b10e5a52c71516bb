package tokenizer

import (
	"fmt"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/pkg/errors"
)

// A vocabulary holds the tokens and the merges between them.
type vocabulary struct {
	tokens       []string // by id, spelled as in the file
	ids          map[string]int32
	added        map[int]string // the text of added tokens, which have no special spelling
	control      map[int]bool
	fillers      map[int]bool
	bytes        [256]int32 // the token of each byte, or noToken
	merges       map[pair]merge
	byteLevel    bool
	ignoreMerges bool
}

type pair struct{ left, right int32 }

type merge struct {
	rank float32 // lowest first
	id   int32
}

func newVocabulary(s *spec, ids map[string]int32) (*vocabulary, error) {
	v := &vocabulary{
		tokens: s.tokens, ids: ids, fillers: s.fillers,
		added: map[int]string{}, control: map[int]bool{},
		byteLevel: s.byteLevel, ignoreMerges: s.ignoreMerges,
	}
	for _, a := range s.added {
		v.added[a.id], v.control[a.id] = a.text, a.isControl()
	}
	for b := range v.bytes {
		v.bytes[b] = v.lookup(v.spellByte(byte(b)))
	}
	switch {
	case s.scores != nil:
		v.mergeByRank(func(id int) float32 { return -s.scores[id] })
	case s.rankedByID:
		v.mergeByRank(func(id int) float32 { return float32(id) })
	default:
		return v, v.mergeByList(s.merges)
	}
	return v, nil
}

func (v *vocabulary) lookup(token string) int32 {
	if id, ok := v.ids[token]; ok {
		return id
	}
	return noToken
}

// isText reports whether text may arrive at id.
func (v *vocabulary) isText(id int) bool { return !v.control[id] && !v.fillers[id] }

// ordinary is lookup for text.
func (v *vocabulary) ordinary(token string) int32 {
	if id := v.lookup(token); v.isText(int(id)) {
		return id
	}
	return noToken
}

func (v *vocabulary) mergeByList(merges [][2]string) error {
	v.merges = make(map[pair]merge, len(merges))
	for rank, m := range merges {
		left, right, both := v.lookup(m[0]), v.lookup(m[1]), v.lookup(m[0]+m[1])
		if min(left, right, both) == noToken {
			return errors.Errorf("merge %d, of %.40q and %.40q, needs a token that is not in the vocabulary", rank, m[0], m[1])
		}
		if v.isText(int(both)) {
			v.merges[pair{left, right}] = merge{float32(rank), both}
		}
	}
	return nil
}

// mergeByRank lets any two tokens merge that together spell a third.
func (v *vocabulary) mergeByRank(rank func(id int) float32) {
	v.merges = map[pair]merge{}
	for id, token := range v.tokens {
		if _, isByte := fallbackByte(token); isByte && !v.byteLevel || !v.isText(id) {
			continue
		}
		for cut := range token {
			if left, right := v.lookup(token[:cut]), v.lookup(token[cut:]); min(left, right) != noToken {
				v.merges[pair{left, right}] = merge{rank(id), int32(id)}
			}
		}
	}
}

// appendText appends the bytes that id stands for. Models pad their output
// beyond the vocabulary; such ids stand for nothing.
func (v *vocabulary) appendText(dst []byte, id int) []byte {
	if text, ok := v.added[id]; ok {
		return append(dst, text...)
	}
	if id < 0 || id >= len(v.tokens) || v.fillers[id] {
		return dst
	}
	token := v.tokens[id]
	if v.byteLevel {
		return appendUnspelled(dst, token)
	}
	if b, ok := fallbackByte(token); ok {
		return append(dst, b)
	}
	return append(dst, strings.ReplaceAll(token, string(spaceMark), " ")...)
}

func (v *vocabulary) spellByte(b byte) string {
	if v.byteLevel {
		return string(runeOfByte[b])
	}
	return fmt.Sprintf("<0x%02X>", b)
}

// fallbackByte parses a token such as <0x0A>.
func fallbackByte(token string) (byte, bool) {
	if len(token) != len("<0x00>") || token[:3] != "<0x" || token[5] != '>' {
		return 0, false
	}
	b, err := strconv.ParseUint(token[3:5], 16, 8)
	return byte(b), err == nil
}

// Byte-level vocabularies spell each byte as a visible character: itself if it
// is one in Latin-1, else the next unused from U+0100.
var runeOfByte, byteOfRune = func() (runes [256]rune, bytes map[rune]byte) {
	bytes = map[rune]byte{}
	unused := rune(0x100)
	for b := range rune(256) {
		runes[b] = b
		if b <= ' ' || b >= 0x7F && b <= 0xA0 || b == 0xAD {
			runes[b] = unused
			unused++
		}
		bytes[runes[b]] = byte(b)
	}
	return runes, bytes
}()

func appendSpelled(dst []byte, text string) []byte {
	for i := range len(text) {
		dst = utf8.AppendRune(dst, runeOfByte[text[i]])
	}
	return dst
}

// appendUnspelled undoes that spelling. A token outside the alphabet is itself.
func appendUnspelled(dst []byte, token string) []byte {
	start := len(dst)
	for _, r := range token {
		b, ok := byteOfRune[r]
		if !ok {
			return append(dst[:start], token...)
		}
		dst = append(dst, b)
	}
	return dst
}
