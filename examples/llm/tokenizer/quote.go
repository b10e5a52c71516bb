package tokenizer

import (
	"strings"
	"unicode"
	"unicode/utf8"
)

// Stand-ins are private-use characters, counted up from the escape, which goes
// before any of them that a text already holds.
const quoteEscape = '\U000F0000'

// quoteBreak is the stand-in for nothing.
const quoteBreak = "\U0010FFFD"

// quotes swaps the characters that open and close control tokens for stand-ins,
// and back. Hiding only whole tokens would not do: a template could join two
// halves, or delete what lies between them. It could also put its own brackets
// around a text, so one that is the name of a control token gets a break.
type quotes struct {
	hide, show *strings.Replacer
	names      map[string]bool // by their spelling
}

// name is what is left of a text without the punctuation and space around it.
func name(text string) string {
	return strings.TrimFunc(text, func(r rune) bool { return !isWordRune(r) })
}

// spelling is a text's letters and digits. The first template of Qwen3-Coder writes the key tool-call as <tool_call>.
func spelling(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsLetter(r) || unicode.IsDigit(r) {
			return r
		}
		return -1
	}, text)
}

func newQuotes(added []addedToken) quotes {
	escape := string(quoteEscape)
	hide := []string{escape, escape + escape, quoteBreak, escape + quoteBreak}
	show := []string{escape + escape, escape, escape + quoteBreak, quoteBreak, quoteBreak, ""}
	seen, names := map[rune]bool{}, map[string]bool{}
	for _, a := range added {
		if !a.isControl() {
			continue
		}
		names[spelling(a.text)] = true
		for _, r := range edges(a.text) {
			if !seen[r] {
				seen[r] = true
				standIn := string(quoteEscape + rune(len(seen)))
				hide = append(hide, string(r), standIn, standIn, escape+standIn)
				show = append(show, standIn, string(r), escape+standIn, standIn)
			}
		}
	}
	delete(names, "")
	return quotes{strings.NewReplacer(hide...), strings.NewReplacer(show...), names}
}

// edges returns a token's first and last characters. It prefers visible ones,
// so that a template still finds the white space that it would trim.
func edges(text string) [2]rune {
	if visible := strings.TrimSpace(text); visible != "" {
		text = visible
	}
	first, _ := utf8.DecodeRuneInString(text)
	last, _ := utf8.DecodeLastRuneInString(text)
	return [2]rune{first, last}
}

// Quote returns text in a form that only [Tokenizer.EncodeQuoted] should read,
// and that it never reads as a control token, however the form has been
// trimmed, split or joined to other text since.
func (t *Tokenizer) Quote(text string) string {
	hide := t.quotes.hide.Replace
	if t.quotes.names[spelling(text)] {
		name := name(text)
		before, after, _ := strings.Cut(text, name)
		return hide(before+name) + quoteBreak + hide(after)
	}
	return hide(text)
}

// EncodeQuoted is [Tokenizer.Encode] for text of which parts come from
// [Tokenizer.Quote]. Those parts are encoded as the text that was quoted, and
// merge with their neighbours as usual.
func (t *Tokenizer) EncodeQuoted(text string) ([]int, error) {
	return t.encode(text, t.quoted, t.quotes.show.Replace)
}
