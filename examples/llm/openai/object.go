package openai

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/pkg/errors"
)

// An object is a JSON object of a request, whose fields are taken one by one. Any that is left is one that
// we cannot honour. A null counts as absent. The objects of a request keep its first failure together.
type object struct {
	path   string // with its final dot
	fields map[string]json.RawMessage
	first  *error
}

func parseBody(body []byte) (*object, error) {
	if !utf8.Valid(body) { // decoding would change the text in silence
		return nil, failuref(http.StatusBadRequest, "invalid_json", "the body is not UTF-8")
	}
	o := &object{first: new(error)}
	var syntax *json.SyntaxError
	if err := json.Unmarshal(bytes.TrimPrefix(body, []byte("\ufeff")), &o.fields); errors.As(err, &syntax) {
		return nil, failuref(http.StatusBadRequest, "invalid_json", "the body is not JSON: %v, at byte %d", err, syntax.Offset)
	} else if err != nil {
		return nil, failuref(http.StatusBadRequest, "invalid_json", "the body is not a JSON object")
	}
	return o, nil
}

func (o *object) refuse(name, code, format string, args ...any) {
	if *o.first == nil {
		*o.first = badParam(o.path+name, code, format, args...)
	}
}

// need refuses a field's value unless ok.
func (o *object) need(ok bool, name, format string, args ...any) {
	if !ok {
		o.refuse(name, "invalid_value", format, args...)
	}
}

// raw takes a field, and returns nil if it is absent.
func (o *object) raw(name string) json.RawMessage {
	value := o.fields[name]
	if delete(o.fields, name); string(value) == "null" {
		return nil
	}
	return value
}

// wholeNumber matches one as Python writes a float.
var wholeNumber = regexp.MustCompile(`^(-?\d+)\.0+$`)

// take reads a field, and reports whether it was there and of the right type.
func take[T any](o *object, name string, into *T) bool {
	value := o.raw(name)
	if whole := wholeNumber.FindSubmatch(value); whole != nil {
		value = whole[1]
	}
	if value != nil && json.Unmarshal(value, into) != nil {
		o.refuse(name, "invalid_type", "want %s", describe(reflect.TypeFor[T]()))
		return false
	}
	return value != nil
}

// require is take for a field that must be there.
func require[T any](o *object, name string, into *T) {
	if !take(o, name, into) {
		o.refuse(name, "missing_required_parameter", "it is required")
	}
}

func describe(t reflect.Type) string {
	switch t.Kind() {
	case reflect.Bool:
		return "true or false"
	case reflect.Int, reflect.Int64:
		return "a whole number"
	case reflect.Float64:
		return "a number"
	case reflect.Slice:
		return "an array, of which each item is " + describe(t.Elem())
	case reflect.Map:
		return "an object"
	}
	return "a string"
}

// isArray reports whether a field is one, and leaves it to be taken.
func (o *object) isArray(name string) bool { return bytes.HasPrefix(o.fields[name], []byte("[")) }

// only takes a field that may have just the given values, as compact JSON, and returns the one that it has.
func (o *object) only(name string, values ...string) string {
	var value bytes.Buffer
	if raw := o.raw(name); raw != nil && (json.Compact(&value, raw) != nil || !slices.Contains(values, value.String())) {
		o.refuse(name, "unsupported_value", "this server supports only %s", strings.Join(values, " or "))
	}
	return value.String()
}

// ignore takes fields that say nothing about the reply.
func (o *object) ignore(names ...string) {
	for _, name := range names {
		delete(o.fields, name)
	}
}

// ignoreRest takes all the fields that are left.
func (o *object) ignoreRest() { clear(o.fields) }

// child passes read a field that is an object, and reports whether it was there.
func (o *object) child(name string, read func(*object)) bool {
	c := &object{path: o.path + name + ".", first: o.first}
	found := take(o, name, &c.fields)
	if found {
		read(c)
		c.refuseRest()
	}
	return found
}

// each passes read the objects of a field that is an array.
func (o *object) each(name string, read func(*object)) {
	var items []map[string]json.RawMessage
	take(o, name, &items)
	for i := 0; i < len(items) && *o.first == nil; i++ {
		c := &object{path: fmt.Sprintf("%s%s[%d].", o.path, name, i), fields: items[i], first: o.first}
		read(c)
		c.refuseRest()
	}
}

func (o *object) refuseRest() {
	for _, name := range slices.Sorted(maps.Keys(o.fields)) {
		if o.raw(name) != nil {
			o.refuse(fmt.Sprintf("%.80s", name), "unsupported_parameter", "this server does not support it")
		}
	}
}

// end refuses what is left, and returns the request's first failure.
func (o *object) end() error {
	o.refuseRest()
	return *o.first
}
