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
	`|\.\s*(?P<method>startswith|endswith|split|find|format|capitalize|title)\s*\(` +
	`|\.\s*(?P<bare>[lr]?strip|items|keys|values)\s*` + noArgument +
	`|\|\s*(?P<filter>trim|tojson|from_?json|string|map|sort|dictsort|list|join|first|last|indent|capitalize|title)\b` +
	`|\|\s*(?P<ofText>lower|upper|replace)\b` +
	`|\bis\s+(?P<not>not\s+)?(?:(?P<test>number|sequence|iterable)|sameas\s+(?P<constant>(?i:true|false|none)))\b` +
	`|(?P<indexed>\b[A-Za-z_]\w*|[\])])\.(?P<index>\d+(?:\.\d+)*)` +
	`|(?P<unpack>[(,]\s*)\*\*`)

// translateCode spells out the white space wherever Python implies it, and calls our functions in place of the engine's.
func translateCode(code string) string {
	return translateOperators(differencePattern.ReplaceAllStringFunc(code, func(use string) string {
		match := differencePattern.FindStringSubmatch(use)
		group := func(name string) string { return match[differencePattern.SubexpIndex(name)] }
		switch {
		case group("method") == "title": // its words are not the filter's
			return "|_titlemethod("
		case group("method") != "":
			return "|_" + group("method") + "("
		case strings.HasSuffix(group("bare"), "strip"):
			return "." + group("bare") + "(" + quote(spaces) + ")"
		case group("bare") != "": // the engine would take a key of that name for the method
			return "|_" + group("bare")
		case group("filter") != "":
			return "|_" + strings.ReplaceAll(group("filter"), "_", "")
		case group("ofText") != "": // the engine would print other values in its own way
			return "|_string" + use
		case group("test") != "":
			return "|_is" + group("test") + " is " + group("not") + "true"
		case group("constant") != "":
			return "is " + group("not") + strings.ToLower(group("constant"))
		case group("index") != "":
			return group("indexed") + "[" + strings.ReplaceAll(group("index"), ".", "][") + "]"
		case group("unpack") != "":
			return group("unpack") + unpackKeyword + "="
		}
		var joined strings.Builder
		for _, literal := range literalPattern.FindAllString(use, -1) {
			joined.WriteString(unescape(literal[1 : len(literal)-1]))
		}
		return quote(joined.String()) + strings.Repeat("\n", strings.Count(use, "\n"))
	}))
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
