package render

import (
	"regexp"
	"strconv"
	"strings"

	"github.com/ardanlabs/jinja"
	"github.com/pkg/errors"
)

// spaces are the characters for which Python's str.isspace is true.
const spaces = "\t\n\v\f\r\x1c\x1d\x1e\x1f \u0085\u00a0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a" +
	"\u2028\u2029\u202f\u205f\u3000"

const (
	stringPattern = `'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"`
	codePattern   = `(?:` + stringPattern + `|[^'"])*?`
)

var (
	// tagPattern matches a raw block, a comment, an expression or a statement.
	tagPattern = regexp.MustCompile(`(?s)\{%[-+]?\s*raw\s*(-?)%\}(.*?)\{%([-+]?)\s*endraw\s*[-+]?%\}|\{#.*?#\}|\{\{` + codePattern + `\}\}|\{%` + codePattern + `%\}`)
	tagOpener  = regexp.MustCompile(`\{[{%#]`)
)

// translate rewrites a template so that the engine treats white space as Python's Jinja does with
// trim_blocks and lstrip_blocks. The engine knows fewer spaces, trims across other tags, and lacks the
// + sign. So text is trimmed here and handed over as string literals, which it leaves alone. Every tag
// stays on its line, for the sake of errors.
func translate(source string) (string, error) {
	// Python reads any line ending as \n, and drops the last.
	source = strings.TrimSuffix(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(source), "\n")
	var out strings.Builder
	var filters []string // of the filter blocks that are open
	before, done := edge{}, 0
	for _, at := range append(tagPattern.FindAllStringSubmatchIndex(source, -1), []int{len(source), len(source)}) {
		text, tag := source[done:at[0]], source[at[0]:at[1]]
		if open := tagOpener.FindStringIndex(text); open != nil {
			return "", errors.Errorf("line %d: a tag is not closed", 1+strings.Count(source[:done+open[0]], "\n"))
		}
		left, code, right := parseTag(tag)
		writeText(&out, text, trimText(text, before, left, done == 0))
		switch {
		case tag == "":
		case at[4] >= 0: // raw
			opening, closing := edge{sign: source[at[2]:at[3]]}, edge{sign: source[at[6]:at[7]], block: true}
			writeText(&out, tag, trimText(source[at[4]:at[5]], opening, closing, false))
		case tag[1] == '#':
			writeText(&out, tag, "")
		case tag[1] == '{':
			out.WriteString("{{ " + translateCode(code) + " }}")
		default:
			out.WriteString(translateStatement(code, &filters))
		}
		before, done = right, at[1]
	}
	return out.String(), nil
}

// An edge is one side of a tag.
type edge struct {
	sign  string // "-", "+" or none
	block bool   // of a statement or a comment
}

func parseTag(tag string) (left edge, code string, right edge) {
	if tag == "" {
		return left, "", right
	}
	code = tag[2 : len(tag)-2]
	left.block, right.block = tag[1] != '{', tag[1] != '{'
	if strings.HasPrefix(code, "-") || strings.HasPrefix(code, "+") {
		left.sign, code = code[:1], code[1:]
	}
	if n := len(code) - 1; strings.HasSuffix(code, "-") || strings.HasSuffix(code, "+") {
		code, right.sign = code[:n], code[n:]
	}
	return left, code, right
}

// trimText returns what is left of the text between two tags. first says that it opens the template.
func trimText(text string, before, after edge, first bool) string {
	if after.sign == "-" {
		text = strings.TrimRight(text, spaces)
	} else if line := strings.LastIndexByte(text, '\n') + 1; after == (edge{block: true}) && (line > 0 || first) && strings.Trim(text[line:], spaces) == "" {
		text = text[:line]
	}
	if before.sign == "-" {
		return strings.TrimLeft(text, spaces)
	} else if before == (edge{block: true}) {
		return strings.TrimPrefix(text, "\n")
	}
	return text
}

// writeText writes an expression for text that takes as many lines as its source did.
func writeText(out *strings.Builder, source, text string) {
	if lines := strings.Count(source, "\n"); text != "" || lines > 0 {
		out.WriteString("{{ " + quote(text) + strings.Repeat("\n", lines) + " }}")
	}
}

var escaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

func quote(text string) string { return `"` + escaper.Replace(text) + `"` }

// translateStatement turns a filter block, in which the engine ignores arguments, into an expression.
func translateStatement(code string, filters *[]string) string {
	words, open := strings.Fields(code), len(*filters)
	switch {
	case len(words) > 1 && words[0] == "filter":
		*filters = append(*filters, strings.Replace(code, "filter", "|", 1))
		return "{% set _filtered %}"
	case len(words) == 1 && words[0] == "endfilter" && open > 0:
		filter := (*filters)[open-1]
		*filters = (*filters)[:open-1]
		return "{% endset %}{{ _filtered" + translateCode(filter) + " }}"
	}
	return "{% " + translateCode(code) + " %}"
}

const noArgument = `\(\s*(?:[Nn]one\s*)?\)`

// spaceUsePattern matches each use of Python's white space, and string literals.
var spaceUsePattern = regexp.MustCompile(`(?s)` + stringPattern + `|\.\s*(?P<method>[lr]?strip|split)\s*` + noArgument +
	`|\|\s*(?P<filter>trim\b(?:\s*` + noArgument + `|\s*\()?|map\s*\(\s*['"]trim['"]\s*\))`)

// translateCode spells out the white space wherever Python implies it.
func translateCode(code string) string {
	return spaceUsePattern.ReplaceAllStringFunc(code, func(use string) string {
		match := spaceUsePattern.FindStringSubmatch(use)
		switch method, filter := match[1], match[2]; {
		case method == "split": // the engine splits at every space but these four
			return ".replace('\x1c', ' ').replace('\x1d', ' ').replace('\x1e', ' ').replace('\x1f', ' ').split()"
		case method != "":
			return "." + method + "(" + quote(spaces) + ")"
		case strings.HasPrefix(filter, "map"):
			return "|" + trimEachFilter
		case strings.HasSuffix(filter, "("): // it names its own characters
			return use
		case filter != "":
			return "|trim(" + quote(spaces) + ")"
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

// trimEachFilter stands in for map('trim'), which the engine lets pass without trimming.
const trimEachFilter = "_trim_each"

func trimEach(args []jinja.Value, _ map[string]jinja.Value) (jinja.Value, error) {
	if !args[0].IsList() {
		return jinja.Undefined(), errors.New("map needs a list")
	}
	var trimmed []jinja.Value
	for _, item := range args[0].AsList().Items {
		if item.IsString() {
			item = jinja.NewString(strings.Trim(item.AsString(), spaces))
		}
		trimmed = append(trimmed, item)
	}
	return jinja.NewList(trimmed), nil
}
