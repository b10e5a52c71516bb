package tokenizer

import (
	"strings"
	"unicode/utf8"
)

// Stand-ins are private-use characters, counted up from the escape, which goes
// before any of them that a text already holds.
const quoteEscape = '\U000F0000'

// quotes swaps the characters that open and close control tokens for stand-ins,
// and back. Hiding only whole tokens would not do: a template could join two
// halves, or delete what lies between them.
type quotes struct{ hide, show *strings.Replacer }

func newQuotes(added []addedToken) quotes {
	escape := string(quoteEscape)
	hide, show := []string{escape, escape + escape}, []string{escape + escape, escape}
	seen := map[rune]bool{}
	for _, a := range added {
		if !a.isControl() {
			continue
		}
		for _, r := range edges(a.text) {
			if !seen[r] {
				seen[r] = true
				standIn := string(quoteEscape + rune(len(seen)))
				hide = append(hide, string(r), standIn, standIn, escape+standIn)
				show = append(show, standIn, string(r), escape+standIn, standIn)
			}
		}
	}
	return quotes{strings.NewReplacer(hide...), strings.NewReplacer(show...)}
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
func (t *Tokenizer) Quote(text string) string { return t.quotes.hide.Replace(text) }

// EncodeQuoted is [Tokenizer.Encode] for text of which parts come from
// [Tokenizer.Quote]. Those parts are encoded as the text that was quoted, and
// merge with their neighbours as usual.
func (t *Tokenizer) EncodeQuoted(text string) ([]int, error) {
	return t.encode(text, t.quoted, t.quotes.show.Replace)
}
