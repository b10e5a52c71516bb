package render

import (
	"regexp"
	"strings"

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
	var out program
	before, done := edge{}, 0
	for _, at := range append(tagPattern.FindAllStringSubmatchIndex(source, -1), []int{len(source), len(source)}) {
		text, tag := source[done:at[0]], source[at[0]:at[1]]
		if open := tagOpener.FindStringIndex(text); open != nil {
			return "", errors.Errorf("line %d: a tag is not closed", 1+strings.Count(source[:done+open[0]], "\n"))
		}
		left, code, right := parseTag(tag)
		out.writeText(text, trimText(text, before, left, done == 0))
		switch {
		case tag == "":
		case at[4] >= 0: // raw
			opening, closing := edge{sign: source[at[2]:at[3]]}, edge{sign: source[at[6]:at[7]], block: true}
			out.writeText(tag, trimText(source[at[4]:at[5]], opening, closing, false))
		case tag[1] == '#':
			out.writeText(tag, "")
		case tag[1] == '{':
			out.write("{{ _string(" + translateCode(code) + ") }}")
		default:
			out.writeStatement(code)
		}
		before, done = right, at[1]
	}
	return strings.Join(out.parts, ""), nil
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
func (p *program) writeText(source, text string) {
	if lines := strings.Count(source, "\n"); text != "" || lines > 0 {
		p.write("{{ " + quote(text) + strings.Repeat("\n", lines) + " }}")
	}
}

var escaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

func quote(text string) string { return `"` + escaper.Replace(text) + `"` }
