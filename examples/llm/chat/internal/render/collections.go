package render

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/ardanlabs/jinja"
	"github.com/pkg/errors"
)

// items returns what a loop over v gives.
func items(v jinja.Value) []jinja.Value {
	switch {
	case v.IsList():
		return slices.Clone(v.AsList().Items)
	case v.IsDict():
		return texts(v.AsDict().Keys)
	case v.IsString():
		return texts(strings.Split(v.AsString(), ""))
	}
	return nil
}

func texts(all []string) []jinja.Value {
	values := make([]jinja.Value, len(all))
	for i, text := range all {
		values[i] = jinja.NewString(text)
	}
	return values
}

func isSequence(v jinja.Value) bool {
	return v.IsList() || v.IsDict() || v.IsString() || v.IsUndefined()
}

// end returns a function that gives the first item, for 0, or the last, for 1.
func end(which int) function {
	return sure(func(c call) jinja.Value {
		all := c.args[0]
		if all.IsString() { // of which only that end need be split
			text := all.AsString()
			n := min(len(text), utf8.UTFMax)
			all = jinja.NewString(text[which*(len(text)-n):][:n])
		}
		if !all.IsList() { // which need not be copied
			all = jinja.NewList(items(all))
		}
		if n := all.AsList().Len(); n > 0 {
			return all.AsList().Get(which * (n - 1))
		}
		return jinja.Undefined()
	})
}

// attribute follows a path such as function.name. An undefined path leads to v itself.
func attribute(v, path jinja.Value) jinja.Value {
	for key := range strings.FieldsFuncSeq(str(path), func(r rune) bool { return r == '.' }) {
		if !v.IsDict() {
			return jinja.Undefined()
		}
		v = v.AsDict().Data[key]
	}
	return v
}

func dict(c call) jinja.Value {
	result := jinja.NewDict()
	update := func(from jinja.Value) {
		for _, item := range items(from) {
			if from.IsDict() {
				result.AsDict().Set(str(item), from.AsDict().Data[str(item)])
			} else {
				result.AsDict().Set(str(item.AsList().Get(0)), item.AsList().Get(1))
			}
		}
	}
	update(c.get(0, ""))
	for _, key := range slices.Sorted(maps.Keys(c.keywords)) { // the engine does not tell their order
		if key != unpackKeyword {
			result.AsDict().Set(key, c.keywords[key])
		}
	}
	update(c.keywords[unpackKeyword])
	return result
}

func list(c call) jinja.Value { return jinja.NewList(items(c.args[0])) }

func pairs(c call) (jinja.Value, error) {
	if !c.args[0].IsDict() {
		return jinja.Undefined(), errors.Errorf("%.40s is not a mapping", c.args[0])
	}
	all := items(c.args[0])
	for i, key := range all {
		all[i] = jinja.NewList([]jinja.Value{key, c.args[0].AsDict().Data[str(key)]})
	}
	return jinja.NewList(all), nil
}

func values(c call) (jinja.Value, error) {
	all, err := pairs(c)
	for i, pair := range items(all) {
		all.AsList().Items[i] = pair.AsList().Get(1)
	}
	return all, err
}

func join(c call) jinja.Value {
	var parts []string
	for _, item := range items(c.args[0]) {
		parts = append(parts, str(attribute(item, c.get(2, "attribute"))))
	}
	return jinja.NewString(strings.Join(parts, str(c.get(1, "d"))))
}

func mapItems(c call) (jinja.Value, error) {
	all := items(c.args[0])
	for i, item := range all {
		each := call{append([]jinja.Value{item}, c.args[min(2, len(c.args)):]...), c.keywords}
		switch filter := str(c.get(1, "")); filter {
		case "":
			if all[i] = attribute(item, c.keywords["attribute"]); all[i].IsUndefined() {
				all[i] = c.keywords["default"]
			}
		case "upper":
			all[i] = jinja.NewString(strings.ToUpper(str(item)))
		case "lower":
			all[i] = jinja.NewString(strings.ToLower(str(item)))
		case "trim":
			all[i] = trim(each)
		case "string":
			all[i] = jinja.NewString(str(item))
		case "tojson":
			all[i] = toJSON(each)
		default:
			return item, errors.Errorf("map does not know the filter %q", filter)
		}
	}
	return jinja.NewList(all), nil
}

func sortItems(c call) jinja.Value {
	key := func(item jinja.Value) jinja.Value { return attribute(item, c.get(3, "attribute")) }
	return sorted(items(c.args[0]), key, c.get(2, "case_sensitive"), c.get(1, "reverse"))
}

func dictSort(c call) (jinja.Value, error) {
	all, err := pairs(c)
	key := func(pair jinja.Value) jinja.Value { return pair.AsList().Get(0) }
	if str(c.get(2, "by")) == "value" {
		key = func(pair jinja.Value) jinja.Value { return pair.AsList().Get(1) }
	}
	return sorted(items(all), key, c.get(1, "case_sensitive"), c.get(3, "reverse")), err
}

func sorted(all []jinja.Value, key func(jinja.Value) jinja.Value, caseSensitive, reverse jinja.Value) jinja.Value {
	text := func(v jinja.Value) string {
		return strings.Map(func(r rune) rune {
			if r >= firstStandIn {
				return -1
			} else if caseSensitive.IsTruthy() {
				return r
			}
			return unicode.ToLower(r)
		}, str(v))
	}
	slices.SortStableFunc(all, func(a, b jinja.Value) int {
		if a, b = key(a), key(b); reverse.IsTruthy() {
			a, b = b, a
		}
		if isNumber(a) && isNumber(b) {
			return cmp.Compare(number(a), number(b))
		}
		return cmp.Compare(text(a), text(b))
	})
	return jinja.NewList(all)
}
