package reply

import (
	"encoding/json"
	"slices"
	"strings"
)

// parameterTags are the markers of one parameter: before its key, after it, before its value and after that.
type parameterTags struct {
	open, afterKey, beforeValue, closing string
	padding                              string // around the value
}

// read reads the parameters of a call, which only white space may separate. value turns one into JSON.
func (t parameterTags) read(name, text string, s syntax, value func(key, text string) (string, string)) []Call {
	open, afterKey, beforeValue, closing := s.mark(t.open), s.mark(t.afterKey), s.mark(t.beforeValue), s.mark(t.closing)
	var members []string
	for text = strings.TrimSpace(text); text != ""; text = strings.TrimSpace(text) {
		rest, opened := strings.CutPrefix(text, open)
		key, rest, keyed := strings.Cut(rest, afterKey)
		if beforeValue != "" && keyed {
			rest, keyed = strings.CutPrefix(strings.TrimSpace(rest), beforeValue)
		}
		end := valueEnd(rest, closing, open)
		if !opened || !keyed || end < 0 {
			return nil
		}
		key, data := value(unmark(key), strings.TrimSuffix(strings.TrimPrefix(unmark(rest[:end]), t.padding), t.padding))
		members, text = append(members, Quote(key)+": "+data), rest[end+len(closing):]
	}
	return withJSON(name, "{"+strings.Join(members, ", ")+"}")
}

// valueEnd finds the first closing tag that the next parameter or nothing follows. A value may hold others.
func valueEnd(text, closing, open string) int {
	for at := 0; ; at += len(closing) {
		i := strings.Index(text[at:], closing)
		if i < 0 {
			return -1
		}
		at += i
		if rest := strings.TrimLeft(text[at+len(closing):], " \t\r\n"); rest == "" || strings.HasPrefix(rest, open) {
			return at
		}
	}
}

func readQwenXML(body string, s syntax) []Call {
	rest, opened := strings.CutPrefix(strings.TrimSpace(body), s.mark("<function="))
	rest, closed := strings.CutSuffix(rest, s.mark("</function>"))
	name, rest, named := strings.Cut(rest, ">")
	if !opened || !closed || !named {
		return readJSON(body, s) // as its forerunners did
	}
	return parameterTags{open: "<parameter=", afterKey: ">", closing: "</parameter>", padding: "\n"}.read(name, rest, s, s.typed(name))
}

func readGLM(body string, s syntax) []Call {
	name, _, _ := strings.Cut(body, s.mark("<arg_key>"))
	if strings.ContainsAny(name, `{<"`) {
		return nil
	}
	tags := parameterTags{open: "<arg_key>", afterKey: "</arg_key>", beforeValue: "<arg_value>", closing: "</arg_value>"}
	return tags.read(name, body[len(name):], s, s.typed(strings.TrimSpace(name)))
}

func readMiniMax(body string, s syntax) []Call {
	name, rest, named := strings.Cut(body, `">`)
	if !named {
		return nil
	}
	return parameterTags{open: `<parameter name="`, afterKey: `">`, closing: "</parameter>"}.read(name, rest, s, s.typed(name))
}

// readDSML reads DeepSeek-V4's parameters, each of which says whether it is a string.
func readDSML(body, tag string, s syntax) []Call {
	name, rest, named := strings.Cut(body, `">`)
	if !named {
		return nil
	}
	tags := parameterTags{open: "<" + tag + `parameter name="`, afterKey: `">`, closing: "</" + tag + "parameter>"}
	return tags.read(name, rest, s, func(key, text string) (string, string) {
		key, isString, _ := strings.Cut(key, `" string="`)
		if isString == "false" && json.Valid([]byte(text)) {
			return key, text
		}
		return key, Quote(text)
	})
}

// A schema is the part of a JSON Schema that tells which types a value may have.
type schema struct {
	Type                json.RawMessage
	Enum                []json.RawMessage
	Ref                 string `json:"$ref"`
	AnyOf, OneOf, AllOf []schema
	Properties          map[string]schema
	Defs                map[string]schema `json:"$defs"`
}

// types returns the types that s names, following one reference into defs.
func (s schema) types(defs map[string]schema) (types []string) {
	var one string
	if json.Unmarshal(s.Type, &one) == nil {
		return []string{one}
	} else if json.Unmarshal(s.Type, &types) == nil {
		return types
	}
	for _, value := range s.Enum {
		types = append(types, typeOf(string(value)))
	}
	for _, choice := range slices.Concat(s.AnyOf, s.OneOf, s.AllOf) {
		types = append(types, choice.types(defs)...)
	}
	if def, ok := defs[strings.TrimPrefix(s.Ref, "#/$defs/")]; ok {
		types = append(types, def.types(nil)...)
	}
	return types
}

// typeOf returns the type of valid JSON.
func typeOf(data string) string {
	switch data[0] {
	case '"':
		return "string"
	case '{':
		return "object"
	case '[':
		return "array"
	case 't', 'f':
		return "boolean"
	case 'n':
		return "null"
	}
	if strings.ContainsAny(data, ".eE") {
		return "number"
	}
	return "integer"
}

// pythonWords are how templates print these values, and so how models write them.
var pythonWords = map[string]string{"True": "true", "False": "false", "None": "null"}

// typed returns a function that reads a parameter of the tool. Its text is a string unless it is JSON
// and the schema either allows that type or allows no string.
func (s syntax) typed(tool string) func(key, text string) (string, string) {
	var parameters schema
	_ = json.Unmarshal(s.schemas[tool], &parameters) // what does not fit is left untyped
	return func(key, text string) (string, string) {
		data := strings.TrimSpace(text)
		if word, ok := pythonWords[data]; ok {
			data = word
		}
		if json.Valid([]byte(data)) {
			types, t := parameters.Properties[key].types(parameters.Defs), typeOf(data)
			allowed := slices.Contains(types, t) || t == "integer" && slices.Contains(types, "number")
			if t != "string" && (allowed || !slices.Contains(types, "string")) {
				return key, data
			}
		}
		return key, Quote(text)
	}
}
