package render

import (
	"regexp"
	"strconv"
	"strings"
)

const noArgument = `\(\s*(?:[Nn]one\s*)?\)`

var literalPattern = regexp.MustCompile(`(?s)` + stringPattern)

// differencePattern matches each run of string literals, and each use of something that the engine does otherwise than Python.
var differencePattern = regexp.MustCompile(`(?s)(?:` + stringPattern + `)(?:\s*(?:` + stringPattern + `))*` +
	`|\.\s*(?P<affix>startswith|endswith)\b` +
	`|\.\s*(?P<method>[lr]?strip|split|items|keys|values)\s*` + noArgument +
	`|\|\s*(?P<filter>trim|tojson|from_?json|string|map|sort|dictsort|list|join)\b` +
	`|(?P<unpack>[(,]\s*)\*\*|%`)

// translateCode spells out the white space wherever Python implies it, and calls our filters in place of the engine's.
func translateCode(code string) string {
	return differencePattern.ReplaceAllStringFunc(code, func(use string) string {
		match := differencePattern.FindStringSubmatch(use)
		switch affix, method, filter, unpack := match[1], match[2], match[3], match[4]; {
		case affix != "": // the engine takes no tuple of them
			return "|_" + affix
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
		case use == "%": // the engine would take a string for zero
			return "|_dividend %"
		}
		var joined strings.Builder
		for _, literal := range literalPattern.FindAllString(use, -1) {
			joined.WriteString(unescape(literal[1 : len(literal)-1]))
		}
		return quote(joined.String()) + strings.Repeat("\n", strings.Count(use, "\n"))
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
