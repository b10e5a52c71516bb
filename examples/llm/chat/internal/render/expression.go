package render

import (
	"regexp"
	"strconv"
	"strings"
)

const noArgument = `\(\s*(?:[Nn]one\s*)?\)`

// differencePattern matches string literals, and each use of something that the engine does otherwise than Python.
var differencePattern = regexp.MustCompile(`(?s)` + stringPattern +
	`|\.\s*(?P<method>[lr]?strip|split|items|keys|values)\s*` + noArgument +
	`|\|\s*(?P<filter>trim|tojson|from_?json|string|map|sort|dictsort|list|join)\b` +
	`|(?P<unpack>[(,]\s*)\*\*`)

// translateCode spells out the white space wherever Python implies it, and calls our filters in place of the engine's.
func translateCode(code string) string {
	return differencePattern.ReplaceAllStringFunc(code, func(use string) string {
		match := differencePattern.FindStringSubmatch(use)
		switch method, filter, unpack := match[1], match[2], match[3]; {
		case method == "split": // the engine splits at every space but these four
			return ".replace('\x1c', ' ').replace('\x1d', ' ').replace('\x1e', ' ').replace('\x1f', ' ').split()"
		case strings.HasSuffix(method, "strip"):
			return "." + method + "(" + quote(spaces) + ")"
		case method != "": // the engine would take a key of that name for the method
			return "|_" + method
		case filter != "":
			return "|_" + strings.ReplaceAll(filter, "_", "")
		case unpack != "":
			return unpack + unpackKeyword + "="
		}
		return quote(unescape(use[1:len(use)-1])) + strings.Repeat("\n", strings.Count(use, "\n"))
	})
}

// unescape reads a string literal. The engine would take the \r of strip('\r\n') for two characters.
func unescape(literal string) string {
	var text strings.Builder
	for {
		plain, escaped, found := strings.Cut(literal, `\`)
		if text.WriteString(plain); !found {
			return text.String()
		}
		if r, _, rest, err := strconv.UnquoteChar(`\`+escaped[:min(len(escaped), 9)], 0); err == nil {
			text.WriteRune(r)
			literal = escaped[min(len(escaped), 9)-len(rest):]
			continue
		}
		switch literal = escaped; escaped[0] {
		case '\n':
			literal = escaped[1:]
		case '\'', '"':
		default:
			text.WriteByte('\\')
		}
	}
}
