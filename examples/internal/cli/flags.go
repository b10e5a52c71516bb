package cli

import (
	"flag"
	"fmt"
	"io"

	"github.com/pkg/errors"
)

// Flags choose the model, the device and the memory. The zero value is ready to [Flags.Parse].
type Flags struct {
	Model, Adapter, Device   string
	ExpertMemory, HostMemory Budget

	context, threads, shareThreads int
	exact, directIO, shareMisses   bool
	version                        bool

	given map[string]bool
}

// Parse adds the flags to a command's own, and reads args. contextDefault describes what the command
// does without -ctx. Once it has answered -h or -version on out, it returns [flag.ErrHelp].
func (f *Flags) Parse(set *flag.FlagSet, args []string, contextDefault string, out io.Writer) error {
	f.define(set, contextDefault)
	set.SetOutput(io.Discard)
	if err := set.Parse(args); err != nil {
		if errors.Is(err, flag.ErrHelp) {
			set.SetOutput(out)
			set.Usage()
		}
		return err
	}
	if f.version {
		fmt.Fprintln(out, version())
		return flag.ErrHelp
	}
	if set.NArg() > 0 {
		return errors.Errorf("unexpected argument %q: use -model PATH, and quote a text or size that has spaces", set.Arg(0))
	}
	f.given = map[string]bool{}
	set.Visit(func(given *flag.Flag) { f.given[given.Name] = true })
	if !f.Given("model") && !f.Given("expert-memory") {
		f.ExpertMemory = Budget{kind: share, share: 0.25}
	}
	return f.check()
}

func (f *Flags) define(set *flag.FlagSet, contextDefault string) {
	set.StringVar(&f.Model, "model", "", "`path` of a GGUF (any shard) or a Hugging Face folder, or OWNER/NAME[:QUANT] on the hub (default: the embedded gopher-moe)")
	set.StringVar(&f.Adapter, "lora", "", "`folder` of a low-rank adapter for the model, as finetune or PEFT saves it")
	set.StringVar(&f.Device, "device", "auto", "auto, cpu, cuda or cuda:N")
	set.Var(&f.ExpertMemory, "expert-memory", "`size` of the device's expert cache: auto, 0, 512MiB, 4GB, or 25% of all experts (default auto; 25% for the embedded model)")
	set.Var(&f.HostMemory, "host-memory", "`size` of the pinned RAM that feeds a GPU with experts (default auto)")
	set.Var((*Count)(&f.context), "ctx", "`tokens` of context, such as 8k, which automatic budgets leave room for; 0 for all that the model has (default: "+contextDefault+")")
	set.BoolVar(&f.exact, "exact", false, "keep activations in float32; slower")
	set.BoolVar(&f.directIO, "direct-io", false, "read experts past the page cache")
	set.Var((*Count)(&f.threads), "threads", "the most `threads` that run at once (default: one for each core)")
	set.BoolVar(&f.shareMisses, "share-misses", false, "always let the CPU compute some of the experts that a GPU misses, or with =false never (default: when that is faster)")
	set.Var((*Count)(&f.shareThreads), "share-threads", "the most `threads` that compute those experts (default: most cores)")
	set.BoolVar(&f.version, "version", false, "print the version")
}

func (f *Flags) check() error {
	switch {
	case f.Given("model") && f.Model == "":
		return errors.New("-model is empty")
	case f.Given("lora") && f.Adapter == "":
		return errors.New("-lora is empty")
	case f.context < 0:
		return errors.Errorf("-ctx is %d: give a number of tokens, or 0 for all that the model has", f.context)
	case f.threads < 0:
		return errors.Errorf("-threads is %d: give a number of threads, or 0 for one for each core", f.threads)
	}
	return nil
}

// Given reports whether a flag, shared or the command's own, was on the command line.
func (f *Flags) Given(name string) bool { return f.given[name] }
