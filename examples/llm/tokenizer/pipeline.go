package tokenizer

import (
	"strings"
	"time"
	"unicode/utf8"

	"github.com/dlclark/regexp2/v2"
	"github.com/pkg/errors"
	"golang.org/x/text/unicode/norm"
)

// spaceMark is how SentencePiece spells a space.
const spaceMark = '▁'

// patternTimeout bounds the search for one word, since a pattern from a file
// can backtrack without end. The published ones are linear.
const patternTimeout = 10 * time.Second

// A pipeline turns the text between added tokens into words.
type pipeline struct {
	normalizers []func(string) string
	splitters   []splitter
	addsSpace   bool // a stage puts a space before the text, which decoding removes
}

// A splitter appends the parts of piece to words. first says that piece opens
// the whole text.
type splitter func(words []string, piece string, first bool) ([]string, error)

func (p *pipeline) normalize(text string) string {
	if text == "" {
		return ""
	}
	for _, normalize := range p.normalizers {
		text = normalize(text)
	}
	return text
}

func (p *pipeline) split(text string, first bool) (words []string, err error) {
	if text == "" {
		return nil, nil
	}
	words = []string{text}
	for _, split := range p.splitters {
		pieces := words
		words = make([]string, 0, len(pieces))
		for i, piece := range pieces {
			if words, err = split(words, piece, first && i == 0); err != nil {
				return nil, err
			}
		}
	}
	return words, nil
}

// unicodeForm normalises to form. Package norm breaks a run of over 30 combining
// marks with a joiner, which is not in the text and so is taken out again.
// The marks of such a run are put in order 30 at a time.
func unicodeForm(form norm.Form) func(string) string {
	return func(text string) string {
		parts := strings.Split(text, norm.GraphemeJoiner)
		for i, part := range parts {
			parts[i] = strings.ReplaceAll(form.String(part), norm.GraphemeJoiner, "")
		}
		return strings.Join(parts, norm.GraphemeJoiner)
	}
}

// addPattern makes a word of each match of pattern, and of the text between.
func (p *pipeline) addPattern(pattern string) error { return p.addCuts(pattern, true) }

// addCuts ends a word after each match of pattern, and if isolated, before it too.
func (p *pipeline) addCuts(pattern string, isolated bool) error {
	re, err := regexp2.Compile(strings.ReplaceAll(pattern, "&&[^", "-[")) // how regexp2 takes one class from another
	if err != nil {
		return errors.Wrapf(ErrUnsupported, "pattern %q (%v)", pattern, err)
	}
	re.MatchTimeout = patternTimeout
	p.splitters = append(p.splitters, func(words []string, piece string, _ bool) ([]string, error) {
		return cutAtMatches(words, piece, re, isolated)
	})
	return nil
}

// cutAtMatches matches on runes but cuts the bytes, so invalid UTF-8 survives.
func cutAtMatches(words []string, piece string, re *regexp2.Regexp, isolated bool) ([]string, error) {
	done := 0 // runes cut off so far
	cutAt := func(end int) {
		size := 0
		for ; done < end; done++ {
			_, n := utf8.DecodeRuneInString(piece[size:])
			size += n
		}
		if size > 0 {
			words, piece = append(words, piece[:size]), piece[size:]
		}
	}
	runes := []rune(piece)
	err := re.FindRunesMatches(runes, 0, func(m regexp2.MatchView) bool {
		start, length, _ := m.GroupRange(0)
		if isolated {
			cutAt(start)
		}
		cutAt(start + length)
		return true
	})
	if err != nil { // its message quotes the whole text
		return nil, errors.Errorf("the tokenizer's pattern %q gave up on %d characters", re, len(runes))
	}
	cutAt(len(runes))
	return words, nil
}

// A prefixRule says whether a piece gets a space before it.
type prefixRule func(first, spaced bool) bool

func prefixNever(_, _ bool) bool          { return false }
func prefixAlways(_, spaced bool) bool    { return !spaced }
func prefixFirst(first, spaced bool) bool { return first && !spaced }

// prefixSentencePiece always opens the text with a space, as SentencePiece does.
// After an added token it adds one only if there is none: that reads both
// "<s>[INST]" and "<s> [INST]" as the tokens that the model was trained on.
func prefixSentencePiece(first, spaced bool) bool { return first || !spaced }

// addSpacing spells each space as mark, and adds one where the rule says.
func (p *pipeline) addSpacing(mark string, prefix prefixRule) {
	p.addsSpace = p.addsSpace || prefix(true, false)
	p.splitters = append(p.splitters, func(words []string, piece string, first bool) ([]string, error) {
		piece = strings.ReplaceAll(piece, " ", mark)
		if prefix(first, strings.HasPrefix(piece, mark)) {
			piece = mark + piece
		}
		return append(words, piece), nil
	})
}
