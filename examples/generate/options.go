package main

import (
	"cmp"
	"encoding/json"
	"flag"
	"io"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/internal/cli"
	"github.com/sluice/sluice/examples/llm/sample"
)

const (
	defaultPrompt = "func (s *Server) Close() error {"
	defaultTokens = 200
	noLimit       = -1
)

type options struct {
	cli.Flags

	prompt, promptFile, system string
	chatOptions                map[string]json.RawMessage
	ids                        []int
	chat, info                 bool

	tokens    int
	stops     []string
	overrides overrides

	logits, trace string
	json          bool
}

func (o *options) flags() *flag.FlagSet {
	f := flag.NewFlagSet("generate", flag.ContinueOnError)
	f.StringVar(&o.prompt, "prompt", defaultPrompt, "`text` to continue, which with -model may be piped in; with -chat, the first message")
	f.StringVar(&o.promptFile, "prompt-file", "", "read -prompt from `file`, less its last line ending")
	f.Func("ids", "the prompt as token `ids`, such as \"1 2 3\"; no BOS is added", o.setIDs)
	f.BoolVar(&o.chat, "chat", false, "hold a conversation, with a line of input for each message")
	f.StringVar(&o.system, "system", "", "the chat's system `message`")
	f.Func("chat-option", "a variable of the chat template, as `name=value`, such as enable_thinking=false; may be repeated", o.setChatOption)
	f.BoolVar(&o.info, "info", false, "print the model and its memory plan, and load no weights")

	f.Var((*cli.Count)(&o.tokens), "n", "the most `tokens` to generate; -1, as in a chat, for no limit")
	f.Func("stop", "stop before this `text`; may be repeated", o.addStop)
	o.overrides.define(f)

	f.StringVar(&o.logits, "logits", "", "write the logits of every prompt position to `file`, as little-endian float32")
	f.StringVar(&o.trace, "trace", "", "write the experts that each token chose to `file`, gzipped")
	f.BoolVar(&o.json, "json", false, "print only the result, as JSON")
	return f
}

// parseOptions returns flag.ErrHelp once it has written the usage to help.
func parseOptions(args []string, help io.Writer) (*options, error) {
	o := &options{tokens: defaultTokens, chatOptions: map[string]json.RawMessage{}}
	if err := o.Parse(o.flags(), args, "enough for the prompt and -n, at least 4096; 8192 in a chat", help); err != nil {
		return nil, err
	}
	o.prompt, o.system = withoutBOM(o.prompt), withoutBOM(o.system)
	if o.chat && !o.Given("n") {
		o.tokens = noLimit
	}
	return o, o.check()
}

func (o *options) check() error {
	switch {
	case o.Given("ids") && o.Given("prompt"):
		return errors.New("-ids and -prompt cannot be used together")
	case o.Given("prompt-file") && (o.Given("ids") || o.Given("prompt")):
		return errors.New("-prompt-file cannot be used with -ids or -prompt")
	case o.chat && (o.Given("ids") || o.logits != ""):
		return errors.New("-chat cannot be used with -ids or -logits")
	case o.Given("system") && !o.chat:
		return errors.New("-system needs -chat")
	case o.Given("chat-option") && !o.chat:
		return errors.New("-chat-option needs -chat")
	case o.tokens < noLimit:
		return errors.Errorf("-n is %d: give a number of tokens, or -1 for no limit", o.tokens)
	}
	return o.overrides.apply(sample.Default()).Check()
}

func (o *options) addStop(text string) error {
	if o.stops = append(o.stops, text); text == "" || !utf8.ValidString(text) {
		return errors.New("want some text, in UTF-8")
	}
	return nil
}

// setChatOption takes a value as JSON, or as Python spells its constants, and otherwise as text.
func (o *options) setChatOption(text string) (err error) {
	name, value, found := strings.Cut(text, "=")
	if !found {
		return errors.New("want a name and a value, such as enable_thinking=false")
	}
	name, value = strings.TrimSpace(name), strings.TrimSpace(value)
	value = cmp.Or(map[string]string{"True": "true", "False": "false", "None": "null"}[value], value)
	if o.chatOptions[name] = json.RawMessage(value); !json.Valid(o.chatOptions[name]) {
		o.chatOptions[name], err = json.Marshal(value)
	}
	return err
}

// setIDs also takes a list as Python or JSON prints it.
func (o *options) setIDs(text string) error {
	o.ids = nil
	for field := range strings.FieldsFuncSeq(withoutBOM(text), func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune(",[]", r) }) {
		id, err := strconv.Atoi(field)
		if err != nil {
			return errors.Errorf("%q is not a token id", field)
		}
		o.ids = append(o.ids, id)
	}
	return nil
}
