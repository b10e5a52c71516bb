package render

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/ardanlabs/jinja"
	"github.com/pkg/errors"
)

// onText adapts a method of strings, whose arguments follow the string.
func onText(method func(text string, c call) (jinja.Value, error)) function {
	return func(c call) (jinja.Value, error) {
		if !c.args[0].IsString() {
			return c.args[0], errors.Errorf("%.40s has no methods of a string", c.args[0])
		}
		return method(c.args[0].AsString(), call{c.args[1:], c.keywords})
	}
}

func hasAffix(has func(text, affix string) bool) function {
	return onText(func(text string, c call) (jinja.Value, error) {
		if len(c.args) != 1 {
			return jinja.Undefined(), errors.New("startswith and endswith take one argument")
		}
		affixes := c.args
		if c.args[0].IsList() {
			affixes = items(c.args[0])
		}
		return jinja.NewBool(slices.ContainsFunc(affixes, func(affix jinja.Value) bool { return has(text, str(affix)) })), nil
	})
}

var spaceRun = regexp.MustCompile("[" + spaces + "]+")

func split(text string, c call) (jinja.Value, error) {
	most := -1
	if cuts := c.get(1, "maxsplit"); cuts.IsInt() && cuts.AsInt() >= 0 {
		most = int(cuts.AsInt()) + 1
	}
	if separator := c.get(0, "sep"); separator.IsString() {
		return jinja.NewList(texts(strings.SplitN(text, separator.AsString(), most))), nil
	}
	words := spaceRun.Split(strings.TrimLeft(text, spaces), most)
	return jinja.NewList(texts(slices.DeleteFunc(words, func(word string) bool { return word == "" }))), nil
}

// find counts characters, as slices do.
func find(text string, c call) (jinja.Value, error) {
	start := int(number(c.get(1, "")))
	if len(c.args) == 0 || len(c.args) > 2 || start < 0 {
		return jinja.Undefined(), errors.New("find takes a text, and a start that is not negative")
	}
	skipped := 0
	for ; skipped < start && text != ""; skipped++ {
		_, size := utf8.DecodeRuneInString(text)
		text = text[size:]
	}
	if before, _, found := strings.Cut(text, str(c.args[0])); found && skipped == start {
		return jinja.NewInt(int64(start + utf8.RuneCountInString(before))), nil
	}
	return jinja.NewInt(-1), nil
}

var fieldPattern = regexp.MustCompile(`\{\{|\}\}|\{[^{}]*\}`)

func format(text string, c call) (_ jinja.Value, err error) {
	next := 0
	text = fieldPattern.ReplaceAllStringFunc(text, func(field string) string {
		if field[0] == field[1] {
			return field[:1]
		}
		name := field[1 : len(field)-1]
		position, notNumber := strconv.Atoi(name)
		if name == "" {
			position, next = next, next+1
		} else if notNumber != nil {
			position = len(c.args)
		}
		if _, named := c.keywords[name]; !named && position >= len(c.args) {
			err = errors.Errorf("format cannot fill in %.40s", field)
		}
		return str(c.get(position, name))
	})
	return jinja.NewString(text), err
}

// capitalizing returns a function that leaves just the first letter of each match in upper case.
func capitalizing(pattern string) function {
	word := regexp.MustCompile(pattern)
	return sure(func(c call) jinja.Value {
		return jinja.NewString(word.ReplaceAllStringFunc(str(c.args[0]), func(word string) string {
			_, size := utf8.DecodeRuneInString(word)
			return strings.ToTitle(word[:size]) + strings.ToLower(word[size:])
		}))
	})
}

func trim(c call) jinja.Value {
	cut := spaces
	if chars := c.get(1, "chars"); chars.IsString() {
		cut = chars.AsString()
	}
	return jinja.NewString(strings.Trim(str(c.args[0]), cut))
}

var lineBreak = regexp.MustCompile("\r\n|[\n\v\f\r\x1c\x1d\x1e\u0085\u2028\u2029]")

func indent(c call) jinja.Value {
	margin := "    "
	if width := c.get(1, "width"); width.IsInt() {
		margin = strings.Repeat(" ", int(width.AsInt()))
	} else if width.IsString() {
		margin = width.AsString()
	}
	lines := lineBreak.Split(str(c.args[0]), -1)
	for i, line := range lines {
		if i == 0 && c.get(2, "first").IsTruthy() || i > 0 && (line != "" || c.get(3, "blank").IsTruthy()) {
			lines[i] = margin + line
		}
	}
	return jinja.NewString(strings.Join(lines, "\n"))
}
