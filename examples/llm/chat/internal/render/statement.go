package render

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// A program is a template as it is rewritten for the engine.
type program struct {
	parts   []string
	filters []string // of the filter blocks that are open
	macros  []string // the names of those that are open
	loops   []loop
}

// A loop is a for block that is open.
type loop struct {
	part  int      // its statement
	fresh []string // the variables that each round starts anew
}

func (p *program) write(part string) { p.parts = append(p.parts, part) }

var (
	// statementPattern matches a statement's keyword, the variable that follows it, and any mark after that.
	statementPattern = regexp.MustCompile(`^\s*(\w*)\s*(\w*)\s*([.,|(]?)`)
	forPattern       = regexp.MustCompile(`(?s)^\s*for\s([\w\s,()]+?)\sin\b(` + codePattern + `)(?:\sif\s(.*))?$`)
)

func (p *program) writeStatement(code string) {
	code = translateCode(code)
	match := statementPattern.FindStringSubmatch(code)
	switch keyword, name := match[1], match[2]; {
	case keyword == "filter": // the engine ignores a filter block's arguments
		p.filters = append(p.filters, translateCode(strings.Replace(code, "filter", "|", 1)))
		code = "set _filtered"
	case keyword == "endfilter" && len(p.filters) > 0:
		p.write("{% endset %}{{ _filtered" + pop(&p.filters) + " }}")
		return
	case keyword == "generation" || keyword == "endgeneration": // these only mark replies for transformers
		return
	case keyword == "macro":
		p.openMacro(name, code)
		return
	case keyword == "endmacro" && len(p.macros) > 0:
		p.write(fmt.Sprintf("{%% endmacro %%}{%% set %s = _unpacking(%[1]s) %%}", pop(&p.macros)))
		return
	case keyword == "for":
		p.openLoop(code)
		return
	case keyword == "endfor" && len(p.loops) > 0:
		pop(&p.loops)
	case keyword == "set" && match[3] != "" && match[3] != ".": // the engine would take it all for one name
		p.write(`{{ raise_exception("setting several names at once, or through a filter, is not supported") }}`)
	case keyword == "set" && match[3] == "" && len(p.loops) > 0:
		p.renewEachRound(name)
	}
	p.write("{% " + code + " %}")
}

// openMacro moves the defaults into the body, since the engine would cut one short at any comma.
func (p *program) openMacro(name, code string) {
	var defaults string
	if open, end := strings.Index(code, "("), strings.LastIndex(code, ")"); open >= 0 && end > open {
		var parameters []string
		for rest := append(tokenize(code[open+1:end]), ","); len(rest) > 0; {
			comma := slices.IndexFunc(rest, is(","))
			parameter, value, optional := strings.Cut(strings.Join(rest[:comma], ""), "=")
			if rest = rest[comma+1:]; optional {
				defaults += fmt.Sprintf("{%% if _isomitted(%s) %%}{%% set %s = %s %%}{%% endif %%}", parameter, strings.TrimSpace(parameter), value)
				parameter = strings.TrimSpace(parameter) + "=_isomitted"
			}
			parameters = append(parameters, parameter)
		}
		code = code[:open+1] + strings.Join(parameters, ",") + code[end:]
	}
	p.macros = append(p.macros, name)
	p.write("{% " + code + " %}" + defaults)
}

func (p *program) openLoop(code string) {
	var targets []string
	if match := forPattern.FindStringSubmatch(code); match != nil {
		targets = strings.FieldsFunc(match[1], func(r rune) bool { return strings.ContainsRune(spaces+",()", r) })
		if names := strings.Join(targets, ","); len(targets) > 1 && match[3] != "" { // the engine would not unpack them for the condition
			p.write(fmt.Sprintf("{%% set _kept = [] %%}{%% for %s in %s %%}{%% if %s %%}{%% set _ = _kept.append([%[1]s]) %%}{%% endif %%}{%% endfor %%}",
				names, match[2], match[3]))
			code = "for " + names + " in _kept"
		}
	}
	p.loops = append(p.loops, loop{len(p.parts), targets})
	p.write("{% " + code + " %}")
}

// renewEachRound makes a variable that the innermost loop sets start each round with the value that
// it has outside. The engine would keep that of the round before.
func (p *program) renewEachRound(name string) {
	l := &p.loops[len(p.loops)-1]
	if !slices.Contains(l.fresh, name) {
		l.fresh = append(l.fresh, name)
		p.parts[l.part] = fmt.Sprintf("{%% set _outer_%s = %[1]s %%}%s{%% set %[1]s = _outer_%[1]s %%}", name, p.parts[l.part])
	}
}

func pop[T any](stack *[]T) T {
	top := (*stack)[len(*stack)-1]
	*stack = (*stack)[:len(*stack)-1]
	return top
}
