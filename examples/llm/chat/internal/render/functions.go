package render

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"unicode"

	"github.com/ardanlabs/jinja"
	"github.com/pkg/errors"
)

type keywords = map[string]jinja.Value

// unpackKeyword passes the argument that a template writes after **.
const unpackKeyword = "_unpack"

// A call holds the arguments of a function, or of a filter after its input.
type call struct {
	args     []jinja.Value
	keywords keywords
}

// get returns an argument that may be given by position or by name, or else an undefined value.
func (c call) get(position int, name string) jinja.Value {
	if position < len(c.args) {
		return c.args[position]
	}
	return c.keywords[name]
}

// functions stand in for those of the engine that differ from Python's. See [translateCode].
var functions = map[string]func(call) (jinja.Value, error){
	"dict": sure(dict), "namespace": sure(dict), "_unpacking": sure(unpacking), "_string": toString, "_trim": sure(trim),
	"_tojson": sure(toJSON), "_fromjson": fromJSON, "_map": mapItems, "_sort": sure(sortItems), "_dictsort": dictSort,
	"_join": sure(join), "_list": sure(list), "_keys": sure(list), "_values": values, "_items": pairs,
	"_startswith": hasAffix(strings.HasPrefix), "_endswith": hasAffix(strings.HasSuffix), "_dividend": dividend,
}

// sure adapts a function that cannot fail.
func sure(f func(call) jinja.Value) func(call) (jinja.Value, error) {
	return func(c call) (jinja.Value, error) { return f(c), nil }
}

// globals returns the variables and the functions.
func globals(r *Request) keywords {
	all := r.Variables.jinja().AsDict().Data
	all["strftime_now"] = strftimeAt(r.Now)
	for name, f := range functions {
		all[name] = jinja.NewCallable(name, func(args []jinja.Value, k keywords) (jinja.Value, error) { return f(call{args, k}) })
	}
	return all
}

// Reserved reports whether a variable of that name would hide a function.
func Reserved(name string) bool {
	return strings.HasPrefix(name, "_") || slices.Contains([]string{"dict", "namespace", "range", "joiner", "cycler", "raise_exception", "strftime_now"}, name)
}

// items returns what a loop over v gives.
func items(v jinja.Value) (all []jinja.Value) {
	var texts []string
	switch {
	case v.IsList():
		return slices.Clone(v.AsList().Items)
	case v.IsDict():
		texts = v.AsDict().Keys
	case v.IsString():
		texts = strings.Split(v.AsString(), "")
	}
	for _, text := range texts {
		all = append(all, jinja.NewString(text))
	}
	return all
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

// unpacking returns a macro that also takes arguments after **.
func unpacking(c call) jinja.Value {
	macro := c.args[0].AsCallable()
	return jinja.NewCallable(macro.Name, func(args []jinja.Value, k keywords) (jinja.Value, error) {
		if more := k[unpackKeyword]; more.IsDict() {
			maps.Copy(k, more.AsDict().Data)
		}
		return macro.Fn(args, k)
	})
}

func fromJSON(c call) (jinja.Value, error) {
	v, err := Parse([]byte(str(c.args[0])), func(s string) string { return s })
	return v.jinja(), err
}

// toString also prints every expression. What the engine cannot read of one, it takes for further arguments.
func toString(c call) (jinja.Value, error) {
	if len(c.args) != 1 {
		return jinja.Undefined(), errors.Errorf("an expression reads as %d values, not one", len(c.args))
	}
	return jinja.NewString(str(c.args[0])), nil
}

func dividend(c call) (jinja.Value, error) {
	if c.args[0].IsString() {
		return jinja.Undefined(), errors.New("formatting a string with % is not supported")
	}
	return c.args[0], nil
}

func hasAffix(has func(text, affix string) bool) func(call) (jinja.Value, error) {
	return func(c call) (jinja.Value, error) {
		if len(c.args) != 2 || !c.args[0].IsString() {
			return jinja.Undefined(), errors.New("startswith and endswith are methods of a string, and take one argument")
		}
		affixes := c.args[1:]
		if c.args[1].IsList() {
			affixes = items(c.args[1])
		}
		return jinja.NewBool(slices.ContainsFunc(affixes, func(affix jinja.Value) bool { return has(c.args[0].AsString(), str(affix)) })), nil
	}
}

func trim(c call) jinja.Value {
	cut := spaces
	if chars := c.get(1, "chars"); chars.IsString() {
		cut = chars.AsString()
	}
	return jinja.NewString(strings.Trim(str(c.args[0]), cut))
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
	var texts []string
	for _, item := range items(c.args[0]) {
		texts = append(texts, str(attribute(item, c.get(2, "attribute"))))
	}
	return jinja.NewString(strings.Join(texts, str(c.get(1, "d"))))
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
	number := func(v jinja.Value) float64 {
		if v.IsInt() {
			return float64(v.AsInt())
		}
		return v.AsFloat()
	}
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
		if a.IsNumber() && b.IsNumber() {
			return cmp.Compare(number(a), number(b))
		}
		return cmp.Compare(text(a), text(b))
	})
	return jinja.NewList(all)
}
