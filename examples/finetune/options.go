package main

import (
	"cmp"
	"flag"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/finetune/internal/noughts"
	"github.com/sluice/sluice/examples/internal/cli"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/train"
)

type options struct {
	cli.Flags
	set *flag.FlagSet

	data, eval, save, resume, work string
	targets, optimizer             string
	rank, tokens                   int
	steps, epochs, warmup, every   int
	alpha, rate, clip, resident    float64
	seed                           uint64

	resumedSteps bool // -steps comes from a save
}

// demonstrationFlags are those that work without -model.
var demonstrationFlags = []string{"steps", "resident", "clip", "device", "save", "resume", "work"}

func parseOptions(args []string, help io.Writer) (*options, error) {
	f := flag.NewFlagSet("finetune", flag.ContinueOnError)
	o := &options{set: f, tokens: 1024, warmup: 5, every: 50}
	f.StringVar(&o.data, "data", "", "the `file` to learn from: JSON Lines, or plain text")
	f.StringVar(&o.eval, "eval", "", "a `file` of held-out data, whose loss is reported")
	f.StringVar(&o.save, "save", "", "save to this `folder` at each report, and on Ctrl-C (default with -model: that of -resume)")
	f.StringVar(&o.resume, "resume", "", "go on from the save in this `folder`")
	f.StringVar(&o.work, "work", "", "keep the working file in this `folder` (default the temporary one)")
	f.IntVar(&o.rank, "rank", 16, "the rank of the adapters")
	f.Float64Var(&o.alpha, "alpha", 0, "an adapter's scale is alpha/rank (default twice the rank)")
	f.StringVar(&o.targets, "targets", "attention", "what gets adapters: a `list` of attention, shared, experts, all (those three), router, and modules such as q_proj")
	f.StringVar(&o.optimizer, "optimizer", "adamw", "adamw or sgd")
	f.Float64Var(&o.rate, "rate", 2e-4, "the learning rate")
	f.Var((*cli.Count)(&o.warmup), "warmup", "the `steps` over which the rate rises")
	f.Float64Var(&o.clip, "clip", 0, "clip gradients to this global `norm`, or with 0 do not (default 1; none without -model)")
	f.Var((*cli.Count)(&o.tokens), "tokens", "the most `tokens` in a step, unless one example has more")
	f.Var((*cli.Count)(&o.steps), "steps", "stop after this `step`, counting those of a save that is resumed (default without -model: 1000)")
	f.IntVar(&o.epochs, "epochs", 3, "stop after so many passes over the data, unless -steps is given")
	f.Var((*cli.Count)(&o.every), "every", "evaluate and save after so many `steps`")
	f.Uint64Var(&o.seed, "seed", 0, "decides the first weights, and the order of the examples")
	f.Float64Var(&o.resident, "resident", 0.25, "without -model, the share of the experts that is resident, from 0 to 1")
	if err := o.Parse(f, args, "the model's; an example may not be longer", help); err != nil {
		return nil, err
	}
	if o.Model == "" {
		return o, o.checkDemonstration()
	}
	if o.save = cmp.Or(o.save, o.resume); !o.Given("clip") {
		o.clip = 1
	}
	if !o.Given("alpha") {
		o.alpha = 2 * float64(o.rank)
	}
	o.targets, o.optimizer = strings.Join(o.targetWords(), ","), strings.ToLower(o.optimizer)
	return o, cmp.Or(o.checkFiles(), o.checkNumbers())
}

func (o *options) checkDemonstration() (err error) {
	o.set.Visit(func(f *flag.Flag) {
		if !slices.Contains(demonstrationFlags, f.Name) {
			err = errors.Errorf("-%s needs -model", f.Name)
		}
	})
	if _, missing := os.Stat(filepath.Join(o.resume, stateFolder)); o.resume != "" && missing == nil {
		return errors.Errorf("%s holds an adapter: to resume it, give its -model and -data again", o.resume)
	}
	return err
}

func (o *options) demonstration() noughts.Options {
	if !o.Given("steps") {
		o.steps = 1000
	}
	return noughts.Options{Steps: o.steps, Resident: o.resident, Clip: o.clip, Device: o.Device, Save: o.save, Resume: o.resume, Work: o.work}
}

func (o *options) checkFiles() error {
	switch {
	case o.data == "":
		return errors.New("-model needs -data, the file to learn from")
	case o.save == "":
		return errors.New("-model needs -save, the folder for the adapter")
	case o.Given("eval") && o.eval == "", o.Given("resume") && o.resume == "":
		return errors.New("-eval or -resume is empty")
	case o.Given("resident"):
		return errors.New("-resident is for the demonstration: with -model, use -expert-memory")
	case o.Adapter != "" && slices.ContainsFunc([]string{"rank", "alpha", "targets"}, o.Given):
		return errors.New("the adapter of -lora has its own -rank, -alpha and -targets")
	}
	return nil
}

func (o *options) checkNumbers() error {
	within := func(x float64) bool { return x >= 0 && x < math.MaxFloat32 }
	switch {
	case o.rank < 1 || o.rank > moe.MaxRank:
		return errors.Errorf("-rank is %d, but must be from 1 to %d", o.rank, moe.MaxRank)
	case !within(o.alpha) || o.alpha == 0:
		return errors.Errorf("-alpha is %v, but must be positive and within float32's range", o.alpha)
	case !within(o.rate) || !within(o.clip):
		return errors.Errorf("-rate and -clip are %v and %v, but must be finite and not negative", o.rate, o.clip)
	case o.optimizer != "adamw" && o.optimizer != "sgd":
		return errors.Errorf("-optimizer is %q, but must be adamw or sgd", o.optimizer)
	case o.Given("steps") && o.Given("epochs"):
		return errors.New("give -steps or -epochs, not both")
	case o.steps < 0 || o.epochs < 0 || o.warmup < 0:
		return errors.New("-steps, -epochs and -warmup cannot be negative")
	case o.tokens < 2 || o.every < 1:
		return errors.New("-tokens must be at least 2, and -every at least 1")
	case o.targets == "":
		return errors.New("-targets is empty")
	}
	return nil
}

func (o *options) targetWords() []string {
	words := strings.FieldsFunc(strings.ToLower(o.targets), func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
	slices.Sort(words)
	return words
}

func (o *options) newOptimizer() train.Optimizer {
	if o.optimizer == "sgd" {
		return train.SGD{}
	}
	return train.AdamW{}
}

// rateAt returns the rate of a step, from 1. It stays level after the warm-up, so that a run can be
// resumed to any length as if that had been its aim.
func (o *options) rateAt(step int) float64 {
	return o.rate * min(float64(step)/float64(max(o.warmup, 1)), 1)
}
