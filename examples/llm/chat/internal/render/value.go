package render

import (
	"bytes"
	"encoding/json"
	"math"
	"strconv"
	"strings"

	"github.com/ardanlabs/jinja"
	"github.com/pkg/errors"
)

// maxDepth bounds the nesting of JSON, which templates walk by recursion.
const maxDepth = 64

// A Value is JSON that keeps the order of its keys, the spelling of its numbers and the bytes of its strings.
type Value struct {
	Kind  Kind
	Text  string   // of a string or a literal
	Keys  []string // of an object
	Items []Value  // of a list or an object
}

// A Kind is the type of a [Value].
type Kind uint8

// The kinds. A literal is a number, true, false or null.
const (
	Object Kind = iota
	List
	String
	Literal
)

// Text returns a string.
func Text(text string) Value { return Value{Kind: String, Text: text} }

// With returns an object with one more key, which overrides an earlier one of that name.
func (v Value) With(key string, item Value) Value {
	v.Keys, v.Items = append(v.Keys, key), append(v.Items, item)
	return v
}

// Size is about how many bytes a template may be expected to write for v.
func (v Value) Size() int {
	n := len(v.Text) + 32
	for _, key := range v.Keys {
		n += len(key)
	}
	for _, item := range v.Items {
		n += item.Size()
	}
	return n
}

// Parse reads JSON, and passes its strings and keys through text.
func Parse(data []byte, text func(string) string) (Value, error) {
	if err := json.Unmarshal(data, new(json.RawMessage)); err != nil {
		return Value{}, err
	}
	d := json.NewDecoder(bytes.NewReader(data))
	d.UseNumber()
	return parse(d, text, 0)
}

func parse(d *json.Decoder, text func(string) string, depth int) (v Value, err error) {
	if depth > maxDepth {
		return v, errors.Errorf("nested more than %d deep", maxDepth)
	}
	token, err := d.Token()
	switch token := token.(type) {
	case nil:
		return Value{Kind: Literal, Text: "null"}, err
	case bool:
		return Value{Kind: Literal, Text: strconv.FormatBool(token)}, nil
	case json.Number:
		return Value{Kind: Literal, Text: string(token)}, nil
	case string:
		return Text(text(token)), nil
	}
	if token == json.Delim('[') {
		v.Kind = List
	}
	for d.More() {
		item, err := parse(d, text, depth+1)
		if err != nil {
			return v, err
		}
		if v.Kind == Object && len(v.Keys) == len(v.Items) {
			v.Keys = append(v.Keys, item.Text)
		} else {
			v.Items = append(v.Items, item)
		}
	}
	_, err = d.Token()
	return v, err
}

// jinja returns v as Python's json.loads would.
func (v Value) jinja() jinja.Value {
	switch {
	case v.Kind == String:
		return jinja.NewString(v.Text)
	case v.Kind == List:
		items := make([]jinja.Value, len(v.Items))
		for i, item := range v.Items {
			items[i] = item.jinja()
		}
		return jinja.NewList(items)
	case v.Kind == Object:
		dict := jinja.NewDict()
		for i, key := range v.Keys {
			dict.AsDict().Set(key, v.Items[i].jinja())
		}
		return dict
	case v.Text == "null":
		return jinja.None()
	case v.Text == "true" || v.Text == "false":
		return jinja.NewBool(v.Text == "true")
	case strings.ContainsAny(v.Text, ".eE"):
		f, _ := strconv.ParseFloat(v.Text, 64) // out of range is infinite, as in Python
		return jinja.NewFloat(f)
	}
	if n, err := strconv.ParseInt(v.Text, 10, 64); err == nil {
		return jinja.NewInt(n)
	}
	return longInteger(v.Text)
}

// longInteger holds the digits of an integer of over 64 bits, for which the engine has no type, as the name of a function.
func longInteger(digits string) jinja.Value {
	return jinja.NewCallable(digits, func([]jinja.Value, keywords) (jinja.Value, error) {
		return jinja.Undefined(), errors.New("an integer is not callable")
	})
}

// formatFloat is Python's repr.
func formatFloat(f float64) string {
	if size := math.Abs(f); size != 0 && (size < 1e-4 || size >= 1e16) {
		return strings.NewReplacer("+Inf", "inf", "Inf", "inf").Replace(strconv.FormatFloat(f, 'e', -1, 64))
	}
	text := strconv.FormatFloat(f, 'f', -1, 64)
	if !strings.Contains(text, ".") {
		text += ".0"
	}
	return text
}
