package chat

import (
	"regexp"
	"strings"

	"github.com/ardanlabs/jinja"
	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm/tokenizer"
)

// ErrNoTemplate is returned for a model that has no chat template.
var ErrNoTemplate = errors.New("the model has no chat template")

// maxTemplateBytes is several times the longest published template. It also
// bounds the depth of the parser's recursion.
const maxTemplateBytes = 128 << 10

// A template renders messages with the variables that transformers passes.
type template struct {
	compiled *jinja.Template
	tokens   map[string]string
}

func compile(t tokenizer.Template) (_ *template, err error) {
	if t.Source == "" {
		return nil, ErrNoTemplate
	}
	defer blame(&err)
	if len(t.Source) > maxTemplateBytes {
		return nil, errors.Errorf("%d bytes exceed the limit of %d", len(t.Source), maxTemplateBytes)
	}
	// Python's Jinja reads any line ending as \n, and drops the last.
	source := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(t.Source)
	compiled, err := jinja.Compile(separateTags(strings.TrimSuffix(source, "\n")))
	return &template{compiled, t.Tokens}, err
}

// tagPattern matches a raw block, a comment, an expression or a statement.
var tagPattern = func() *regexp.Regexp {
	const body = `(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^'"])*?`
	return regexp.MustCompile(`(?s)\{%-?\s*raw\s*-?%\}.*?endraw\s*-?%\}|\{#.*?#\}|\{\{` + body + `\}\}|\{%` + body + `%\}`)
}()

// separateTags puts a space, and a dash that trims it, before each tag that has
// no text before it. That changes nothing in Python. Our engine trims the nearest
// text even past other tags, and would drop the newline of "{% if a %}{{ b }}\n".
func separateTags(source string) string {
	var out strings.Builder
	done := 0
	for _, tag := range tagPattern.FindAllStringIndex(source, -1) {
		if start := tag[0]; start == done {
			out.WriteString(" " + source[start:start+2] + "-" + strings.TrimPrefix(source[start+2:tag[1]], "-"))
		} else {
			out.WriteString(source[done:tag[1]])
		}
		done = tag[1]
	}
	return out.String() + source[done:]
}

func (t *template) render(messages []message, content func(message) string, openReply bool) (_ string, err error) {
	defer blame(&err)
	list := make([]jinja.Value, len(messages))
	for i, m := range messages {
		list[i] = jinja.NewDict()
		list[i].AsDict().Set("role", jinja.NewString(m.role))
		list[i].AsDict().Set("content", jinja.NewString(content(m)))
	}
	variables := map[string]jinja.Value{
		"messages":              jinja.NewList(list),
		"add_generation_prompt": jinja.NewBool(openReply),
		"tools":                 jinja.None(),
		"documents":             jinja.None(),
	}
	for name, token := range t.tokens {
		variables[name] = jinja.NewString(token)
	}
	return t.compiled.RenderValues(variables)
}

// blame, when deferred, names the template as the cause of an error or of a
// panic in the Jinja engine.
func blame(err *error) {
	if cause := recover(); cause != nil {
		*err = errors.Errorf("%v", cause)
	}
	*err = errors.Wrap(*err, "chat template")
}
