package main

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/internal/cli"
	"github.com/sluice/sluice/examples/llm/sample"
)

// overrides are the sampling flags that were given. Each changes one of the model's settings.
type overrides []func(*sample.Config)

func (o *overrides) define(f *flag.FlagSet) {
	const orElse = " (default: the model's, or %v)"
	d := sample.Default()
	f.Func("temp", fmt.Sprintf("`temperature`; 0 is greedy"+orElse, d.Temperature),
		override(o, parseNumber, func(c *sample.Config, v float64) { c.Temperature = v }))
	f.Func("top-k", fmt.Sprintf("choose among the `k` likeliest tokens; 0 or -1 for all"+orElse, d.TopK),
		override(o, cli.ParseCount, func(c *sample.Config, v int) { c.TopK = v }))
	f.Func("top-p", fmt.Sprintf("choose among the fewest tokens with this `share` of the probability; 1 for all"+orElse, d.TopP),
		override(o, parseNumber, (*sample.Config).SetTopP))
	f.Func("min-p", fmt.Sprintf("choose among the tokens with this `share` of the likeliest one's probability"+orElse, d.MinP),
		override(o, parseNumber, func(c *sample.Config, v float64) { c.MinP = v }))
	f.Func("repeat-penalty", fmt.Sprintf("`factor` against recent tokens; 1 for none"+orElse, d.RepeatPenalty),
		override(o, parseNumber, func(c *sample.Config, v float64) { c.RepeatPenalty = v }))
	f.Func("repeat-last-n", fmt.Sprintf("how many `tokens` are recent; -1 for all"+orElse, d.RepeatLastN),
		override(o, cli.ParseCount, func(c *sample.Config, v int) { c.RepeatLastN = v }))
	f.Func("presence-penalty", fmt.Sprintf("`amount` taken from the logit of each token that has been generated"+orElse, d.PresencePenalty),
		override(o, parseNumber, func(c *sample.Config, v float64) { c.PresencePenalty = v }))
	f.Func("frequency-penalty", fmt.Sprintf("`amount` taken from it for each time"+orElse, d.FrequencyPenalty),
		override(o, parseNumber, func(c *sample.Config, v float64) { c.FrequencyPenalty = v }))
	f.Func("logit-bias", "add to a token's logit, as `id=amount`; -inf rules it out; may be repeated",
		override(o, parseBias, func(c *sample.Config, v bias) { c.Bias[v.id] = v.amount }))
	f.Func("seed", "`seed` of the random choices; -1 for a new one (default 0)",
		override(o, parseSeed, func(c *sample.Config, v uint64) { c.Seed = v }))
}

// override returns the function that reads a flag into o.
func override[T any](o *overrides, parse func(string) (T, error), set func(*sample.Config, T)) func(string) error {
	return func(text string) error {
		value, err := parse(strings.TrimSpace(text))
		*o = append(*o, func(c *sample.Config) { set(c, value) })
		return err
	}
}

func (o overrides) apply(c sample.Config) sample.Config {
	c.Bias = map[int]float64{}
	for _, set := range o {
		set(&c)
	}
	return c
}

func parseNumber(text string) (float64, error) {
	number, err := strconv.ParseFloat(text, 64)
	if err != nil {
		return 0, errors.New("want a number such as 0.7")
	}
	return number, nil
}

type bias struct {
	id     int
	amount float64
}

func parseBias(text string) (b bias, err error) {
	id, amount, _ := strings.Cut(text, "=")
	if b.id, err = strconv.Atoi(strings.TrimSpace(id)); err == nil {
		b.amount, err = parseNumber(strings.TrimSpace(amount))
	}
	if err != nil {
		return b, errors.New("want a token id and a number, such as 15043=-2")
	}
	return b, nil
}

func parseSeed(text string) (uint64, error) {
	if text == "-1" {
		return uint64(rand.Uint32()), nil // short enough to type again
	}
	seed, err := strconv.ParseUint(text, 10, 64)
	if err != nil {
		return 0, errors.New("want a whole number of 0 or more, or -1 for a new seed")
	}
	return seed, nil
}

// samplingFlags spells c as the flags that repeat it.
func samplingFlags(c sample.Config) string {
	text := fmt.Sprintf("-temp %v", c.Temperature)
	if c.Temperature > 0 {
		text += fmt.Sprintf(" -top-k %d -top-p %v -min-p %v -seed %d", c.TopK, c.TopP, c.MinP, c.Seed)
	}
	if c.RepeatPenalty != 1 {
		text += fmt.Sprintf(" -repeat-penalty %v -repeat-last-n %d", c.RepeatPenalty, c.RepeatLastN)
	}
	if c.PresencePenalty != 0 || c.FrequencyPenalty != 0 {
		text += fmt.Sprintf(" -presence-penalty %v -frequency-penalty %v", c.PresencePenalty, c.FrequencyPenalty)
	}
	for _, id := range slices.Sorted(maps.Keys(c.Bias)) {
		text += fmt.Sprintf(" -logit-bias %d=%v", id, c.Bias[id])
	}
	return text
}
