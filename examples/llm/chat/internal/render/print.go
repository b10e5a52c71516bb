package render

import (
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/ardanlabs/jinja"
)

// A printer writes values as Python's json.dumps does, or else as its repr.
type printer struct {
	strings.Builder
	json, ascii, sorted bool
	comma, colon        string
	newline, indent     string
}

// str is Python's str.
func str(v jinja.Value) string {
	switch {
	case v.IsString():
		return v.AsString()
	case v.IsUndefined():
		return ""
	}
	p := printer{comma: ", ", colon: ": "}
	p.value(v, 0)
	return p.String()
}

func toJSON(c call) jinja.Value {
	p := printer{json: true, ascii: c.get(1, "ensure_ascii").IsTruthy(), sorted: c.get(4, "sort_keys").IsTruthy(), comma: ", ", colon: ": "}
	if indent := c.get(2, "indent"); indent.IsInt() {
		p.comma, p.newline, p.indent = ",", "\n", strings.Repeat(" ", int(indent.AsInt()))
	} else if indent.IsString() {
		p.comma, p.newline, p.indent = ",", "\n", indent.AsString()
	}
	if separators := items(c.get(3, "separators")); len(separators) == 2 {
		p.comma, p.colon = str(separators[0]), str(separators[1])
	}
	p.value(c.args[0], 0)
	return jinja.NewString(p.String())
}

var jsonWords = strings.NewReplacer("None", "null", "Undefined", "null", "True", "true", "False", "false", "inf", "Infinity")

func (p *printer) value(v jinja.Value, depth int) {
	var word string
	switch {
	case v.IsString():
		p.text(v.AsString())
	case v.IsList():
		list := v.AsList()
		p.each("[", "]", list.Len(), depth, func(i int) { p.value(list.Get(i), depth+1) })
	case v.IsDict():
		dict := v.AsDict()
		keys := dict.Keys
		if p.sorted {
			keys = slices.Sorted(slices.Values(keys))
		}
		p.each("{", "}", len(keys), depth, func(i int) {
			p.text(keys[i])
			p.WriteString(p.colon)
			p.value(dict.Data[keys[i]], depth+1)
		})
	case v.IsFloat():
		word = formatFloat(v.AsFloat())
	case v.IsCallable():
		word = v.AsCallable().Name
	default:
		word = v.String()
	}
	if p.json && word != "" {
		word = jsonWords.Replace(word)
	}
	p.WriteString(word)
}

func (p *printer) each(opening, closing string, n, depth int, item func(int)) {
	p.WriteString(opening)
	for i := range n {
		if i > 0 {
			p.WriteString(p.comma)
		}
		p.WriteString(p.newline + strings.Repeat(p.indent, depth+1))
		item(i)
	}
	if n > 0 {
		p.WriteString(p.newline + strings.Repeat(p.indent, depth))
	}
	p.WriteString(closing)
}

// firstStandIn opens the private-use planes, whose characters may stand for quoted ones. They are neither escaped nor sorted by.
const firstStandIn = 0xF0000

func (p *printer) text(s string) {
	mark, controls := '"', "\n\r\t\b\f"
	if !p.json {
		if controls = controls[:3]; !strings.Contains(s, "'") || strings.Contains(s, `"`) {
			mark = '\''
		}
	}
	p.WriteRune(mark)
	for len(s) > 0 {
		r, size := utf8.DecodeRuneInString(s)
		switch {
		case r == mark || r == '\\':
			p.WriteString(`\` + s[:1])
		case r < ' ' && strings.ContainsRune(controls, r):
			p.WriteString(`\` + string("nrtbf"[strings.IndexRune(controls, r)]))
		case r >= firstStandIn, p.json && r >= ' ' && (!p.ascii || r <= '~'), !p.json && unicode.IsPrint(r):
			p.WriteString(s[:size])
		case !p.json && r <= 0xFF:
			fmt.Fprintf(p, `\x%02x`, r)
		case !p.json && r > 0xFFFF:
			fmt.Fprintf(p, `\U%08x`, r)
		default:
			for _, unit := range utf16.AppendRune(nil, r) {
				fmt.Fprintf(p, `\u%04x`, unit)
			}
		}
		s = s[size:]
	}
	p.WriteRune(mark)
}
