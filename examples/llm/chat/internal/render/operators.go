package render

import (
	"math"
	"slices"
	"strings"

	"github.com/ardanlabs/jinja"
	"github.com/pkg/errors"
)

type operator = func(a, b jinja.Value) (jinja.Value, error)

func binary(op operator) function {
	return func(c call) (jinja.Value, error) {
		if len(c.args) != 2 { // see [toString]
			return jinja.Undefined(), errors.Errorf("an operator has %d operands, not two", len(c.args))
		}
		return op(c.args[0], c.args[1])
	}
}

func concat(a, b jinja.Value) (jinja.Value, error) { return jinja.NewString(str(a) + str(b)), nil }

func times(a, b jinja.Value) (jinja.Value, error) {
	if a.IsInt() {
		a, b = b, a
	}
	switch {
	case a.IsString() && b.IsInt():
		return jinja.NewString(strings.Repeat(a.AsString(), max(int(b.AsInt()), 0))), nil
	case a.IsList() && b.IsInt():
		return jinja.NewList(slices.Repeat(a.AsList().Items, max(int(b.AsInt()), 0))), nil
	}
	return arithmetic("*", func(x, y float64) float64 { return x * y })(a, b)
}

func percent(a, b jinja.Value) (jinja.Value, error) {
	if a.IsString() {
		return a, errors.New("formatting a string with % is not supported")
	}
	return arithmetic("%", remainder)(a, b)
}

// arithmetic adapts an operator on numbers, which gives an integer for integers where it can.
func arithmetic(symbol string, f func(x, y float64) float64) operator {
	const exact = 1 << 53
	return func(a, b jinja.Value) (jinja.Value, error) {
		x, y, floats, limit := number(a), number(b), a.IsFloat() || b.IsFloat(), float64(exact)
		if floats {
			limit = math.Inf(1)
		}
		switch result := f(x, y); {
		case !isNumber(a) || !isNumber(b) || !(max(math.Abs(x), math.Abs(y), math.Abs(result)) < limit): // or divided by zero
			return a, errors.Errorf("cannot compute %.40s %s %.40s", a, symbol, b)
		case floats || result != math.Trunc(result):
			return jinja.NewFloat(result), nil
		default:
			return jinja.NewInt(int64(result)), nil
		}
	}
}

// remainder has the sign of b, as in Python.
func remainder(a, b float64) float64 {
	r := math.Mod(a, b)
	if r*b < 0 {
		r += b
	}
	return r
}

func quotient(a, b float64) float64 { return math.Round((a - remainder(a, b)) / b) }

func isNumber(v jinja.Value) bool { return v.IsNumber() || v.IsBool() }

func number(v jinja.Value) float64 {
	switch {
	case v.IsInt():
		return float64(v.AsInt())
	case v.IsFloat():
		return v.AsFloat()
	case v.IsTruthy():
		return 1
	}
	return 0
}
