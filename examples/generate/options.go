package main

import (
	"flag"
	"io"
	"strconv"
	"strings"
	"unicode"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm/sample"
)

const (
	defaultPrompt = "func (s *Server) Close() error {"
	defaultTokens = 200
	noLimit       = -1
)

type options struct {
	model, device                string
	expertMemory, hostMemory     budget
	context                      int
	exact, directIO, shareMisses bool
	shareThreads                 int

	prompt, system string
	ids            []int
	chat, info     bool

	tokens    int
	overrides overrides

	logits, trace string
	json          bool

	given map[string]bool // the flags on the command line
}

func (o *options) flags() *flag.FlagSet {
	f := flag.NewFlagSet("generate", flag.ContinueOnError)
	f.StringVar(&o.model, "model", "", "`path` of a GGUF (any shard) or a Hugging Face folder (default: the embedded gopher-moe)")
	f.StringVar(&o.device, "device", "auto", "auto, cpu, cuda or cuda:N")
	f.Var(&o.expertMemory, "expert-memory", "`size` of the device's expert cache: auto, 0, 512MiB, 4GB, or 25% of all experts (default auto; 25% for the embedded model)")
	f.Var(&o.hostMemory, "host-memory", "`size` of the pinned RAM that feeds a GPU with experts (default auto)")
	f.Var((*count)(&o.context), "ctx", "`tokens` of context, such as 8k, which automatic budgets leave room for; 0 for all that the model has (default: enough for the prompt and -n, at least 4096; 8192 in a chat)")
	f.BoolVar(&o.exact, "exact", false, "keep activations in float32; slower")
	f.BoolVar(&o.directIO, "direct-io", false, "read experts past the page cache")
	f.BoolVar(&o.shareMisses, "share-misses", false, "always let the CPU compute some of the experts that a GPU misses, or with =false never (default: when that is faster)")
	f.Var((*count)(&o.shareThreads), "share-threads", "the most `threads` that compute those experts (default: most cores)")

	f.StringVar(&o.prompt, "prompt", defaultPrompt, "`text` to continue, which with -model may be piped in; with -chat, the first message")
	f.Func("ids", "the prompt as token `ids`, such as \"1 2 3\"; no BOS is added", o.setIDs)
	f.BoolVar(&o.chat, "chat", false, "hold a conversation, with a line of input for each message")
	f.StringVar(&o.system, "system", "", "the chat's system `message`")
	f.BoolVar(&o.info, "info", false, "print the model and its memory plan, and load no weights")

	f.Var((*count)(&o.tokens), "n", "the most `tokens` to generate; -1, as in a chat, for no limit")
	o.overrides.define(f)

	f.StringVar(&o.logits, "logits", "", "write the logits of every prompt position to `file`, as little-endian float32")
	f.StringVar(&o.trace, "trace", "", "write the experts that each token chose to `file`, gzipped")
	f.BoolVar(&o.json, "json", false, "print only the result, as JSON")
	return f
}

// parseOptions returns flag.ErrHelp once it has written the usage to help.
func parseOptions(args []string, help io.Writer) (*options, error) {
	o := &options{tokens: defaultTokens, given: map[string]bool{}}
	f := o.flags()
	f.SetOutput(io.Discard)
	if err := f.Parse(args); err != nil {
		if errors.Is(err, flag.ErrHelp) {
			f.SetOutput(help)
			f.Usage()
		}
		return nil, err
	}
	if f.NArg() > 0 {
		return nil, errors.Errorf("unexpected argument %q: use -model PATH, and quote a -prompt or size that has spaces", f.Arg(0))
	}
	f.Visit(func(f *flag.Flag) { o.given[f.Name] = true })
	o.prompt, o.system = withoutBOM(o.prompt), withoutBOM(o.system)
	if !o.given["model"] && !o.given["expert-memory"] {
		o.expertMemory = budget{kind: share, share: 0.25}
	}
	if o.chat && !o.given["n"] {
		o.tokens = noLimit
	}
	return o, o.check()
}

func (o *options) check() error {
	switch {
	case o.given["model"] && o.model == "":
		return errors.New("-model is empty")
	case o.given["ids"] && o.given["prompt"]:
		return errors.New("-ids and -prompt cannot be used together")
	case o.chat && (o.given["ids"] || o.logits != ""):
		return errors.New("-chat cannot be used with -ids or -logits")
	case o.given["system"] && !o.chat:
		return errors.New("-system needs -chat")
	case o.tokens < noLimit:
		return errors.Errorf("-n is %d: give a number of tokens, or -1 for no limit", o.tokens)
	case o.context < 0:
		return errors.Errorf("-ctx is %d: give a number of tokens, or 0 for all that the model has", o.context)
	}
	return o.overrides.apply(sample.Default()).Check()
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
