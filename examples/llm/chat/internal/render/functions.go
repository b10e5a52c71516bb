package render

import (
	"maps"
	"math"
	"slices"
	"strings"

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

type function = func(call) (jinja.Value, error)

// functions stand in for those of the engine that differ from Python's. See [translateCode].
var functions = map[string]function{
	"dict": sure(dict), "namespace": sure(dict), "_unpacking": sure(unpacking), "_string": toString, "_trim": sure(trim),
	"_tojson": sure(toJSON), "_fromjson": fromJSON, "_map": mapItems, "_sort": sure(sortItems), "_dictsort": dictSort,
	"_join": sure(join), "_list": sure(list), "_keys": sure(list), "_values": values, "_items": pairs,
	"_first": end(0), "_last": end(1), "_indent": sure(indent),
	"_capitalize": capitalizing(`(?s).+`), "_title": capitalizing(`[^-({[<` + spaces + `]+`), "_titlemethod": capitalizing(`\pL+`),
	"_startswith": hasAffix(strings.HasPrefix), "_endswith": hasAffix(strings.HasSuffix),
	"_split": onText(split), "_find": onText(find), "_format": onText(format),
	"_isnumber": test(isNumber), "_issequence": test(isSequence), "_isiterable": test(isSequence), "_isomitted": test(isOmitted),
	"_concat": binary(concat), "_times": binary(times), "_remainder": binary(percent),
	"_quotient": binary(arithmetic("//", quotient)), "_power": binary(arithmetic("**", math.Pow)),
}

// sure adapts a function that cannot fail.
func sure(f func(call) jinja.Value) function {
	return func(c call) (jinja.Value, error) { return f(c), nil }
}

func test(holds func(jinja.Value) bool) function {
	return sure(func(c call) jinja.Value { return jinja.NewBool(holds(c.args[0])) })
}

// isOmitted finds the value of an argument that a macro was not given, which is this function itself.
func isOmitted(v jinja.Value) bool { return v.IsCallable() && v.AsCallable().Name == "_isomitted" }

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
