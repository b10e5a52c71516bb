package reply

import "strings"

// readGemma reads call:NAME{key:VALUE,…}, which is JSON but for bare keys and a token in place of each quotation mark.
func readGemma(body string, s syntax) []Call {
	rest, ok := strings.CutPrefix(strings.TrimSpace(body), "call:")
	brace := strings.IndexByte(rest, '{')
	parts := strings.Split(rest[max(brace, 0):], s.mark(`<|"|>`))
	if !ok || brace < 0 || len(parts)%2 == 0 {
		return nil
	}
	var arguments strings.Builder
	for i, part := range parts {
		if part = unmark(part); i%2 == 1 {
			arguments.WriteString(Quote(part))
		} else {
			writeBare(&arguments, part)
		}
	}
	return withJSON(rest[:brace], arguments.String())
}

// writeBare writes the text between strings as JSON.
func writeBare(out *strings.Builder, text string) {
	for text != "" {
		end := strings.IndexAny(text, "{}[],:")
		if end < 0 {
			out.WriteString(text)
			return
		}
		word, sign := strings.TrimSpace(text[:end]), text[end:end+1]
		if literal, ok := pythonWords[word]; ok && sign != ":" {
			word = literal
		} else if sign == ":" && word != "" && word[0] != '"' {
			word = Quote(word)
		}
		if out.WriteString(word + sign); sign == "," || sign == ":" {
			out.WriteByte(' ')
		}
		text = text[end+1:]
	}
}
