package render

import (
	"regexp"
	"slices"
	"strings"
)

// tokenPattern matches a token and the white space before it.
var tokenPattern = regexp.MustCompile(`(?s)\s*(?:` + stringPattern + `|\d[\d_.]*[eE][-+]\d+|\.?\w+|\*\*|//|[<>=!]=|.)`)

// precedence lists what can stand between operands, the loosest first. The engine gets the first row right.
var precedence = [][]string{
	strings.Fields(", : = if elif else or and not in is == != < <= > >= + -"),
	{"~"},
	{"*", "/", "//", "%"},
	{"**"},
}

// operators names the functions that stand in for those on which the engine differs from Python.
var operators = map[string]string{"~": "_concat", "*": "_times", "//": "_quotient", "%": "_remainder", "**": "_power"}

// translateOperators rewrites a % b as _remainder(a, b), and so on.
func translateOperators(code string) string { return fold(tokenize(code), 0) }

// tokenize makes a single token of each pair of brackets, with the operators within it translated.
func tokenize(code string) []string {
	open := [][]string{nil} // the tokens within each open bracket
	for _, token := range tokenPattern.FindAllString(code, -1) {
		switch strings.TrimSpace(token) {
		case "(", "[", "{":
			open = append(open, nil)
		case ")", "]", "}":
			if len(open) > 1 {
				inner := pop(&open)
				token = inner[0] + fold(inner[1:], 0) + token
			}
		}
		open[len(open)-1] = append(open[len(open)-1], token)
	}
	if len(open) > 1 {
		return []string{code} // for the engine to complain of
	}
	return open[0]
}

// fold joins, from the left, the operands of one row of [precedence].
func fold(tokens []string, row int) string {
	if row == len(precedence) {
		return operand(tokens)
	}
	var left, operator string
	for start, i := 0, 0; i <= len(tokens); i++ {
		if i < len(tokens) && (rowOf(tokens[i]) != row || isSign(tokens, i)) {
			continue
		}
		right := fold(tokens[start:i], row+1)
		if name := operators[strings.TrimSpace(operator)]; name != "" {
			left = " " + name + "(" + left + strings.Replace(operator, strings.TrimSpace(operator), ",", 1) + right + ")"
		} else {
			left += operator + right
		}
		if i < len(tokens) {
			operator, start = tokens[i], i+1
		}
	}
	return left
}

// operand joins the tokens of one. A sign binds more tightly than a filter, but for one that stands for a method.
func operand(tokens []string) string {
	if filter := slices.IndexFunc(tokens, is("|")); filter > 0 && isSign(tokens, 0) && !slices.Contains(tokens, "_find") {
		return " (" + strings.Join(tokens[:filter], "") + ")" + strings.Join(tokens[filter:], "")
	}
	return strings.Join(tokens, "")
}

func is(symbol string) func(token string) bool {
	return func(token string) bool { return strings.TrimSpace(token) == symbol }
}

// rowOf returns a token's row of [precedence], or -1 if it is part of an operand.
func rowOf(token string) int {
	return slices.IndexFunc(precedence, func(row []string) bool { return slices.Contains(row, strings.TrimSpace(token)) })
}

func isSign(tokens []string, i int) bool {
	token := strings.TrimSpace(tokens[i])
	return (token == "-" || token == "+") && (i == 0 || rowOf(tokens[i-1]) >= 0)
}
