package sample

import (
	"cmp"
	"math"

	"github.com/pkg/errors"
)

// Config says how to choose. Its zero value is greedy, and any other field that is zero changes nothing.
type Config struct {
	Bias map[int]float64 // is added to the logits of some tokens; -Inf rules one out

	RepeatPenalty float64 // divides a recent token's logit, or multiplies a negative one; 0 and 1 change nothing
	RepeatLastN   int     // how many tokens are recent, the prompt's included; negative for all

	PresencePenalty  float64 // is taken from the logit of each token that has been chosen
	FrequencyPenalty float64 // and this, once for each time that it has

	Temperature float64 // divides the logits; 0 takes the highest
	TopK        int     // keeps the k likeliest tokens; 0 or less keeps all
	TopP        float64 // keeps the fewest tokens that hold this share of the probability; 0 and 1 keep all
	MinP        float64 // keeps the tokens that have this share of the likeliest one's probability
	Seed        uint64  // the same seed and logits give the same choices
}

// Default returns the settings for a model that declares none.
func Default() Config {
	return Config{RepeatPenalty: 1, RepeatLastN: 64, Temperature: 0.8, TopK: 40, TopP: 0.95}
}

// SetTopP takes a top-p as flags, files and protocols give it, where 0 keeps only the likeliest token.
func (c *Config) SetTopP(p float64) {
	const least = 1e-10 // under one in All
	c.TopP = cmp.Or(p, least)
}

// Check returns an error that names a setting that is out of range.
func (c Config) Check() error {
	switch {
	case !(c.RepeatPenalty >= 0) || math.IsInf(c.RepeatPenalty, 0):
		return errors.Errorf("repeat penalty %v is not a finite number of 0 or more", c.RepeatPenalty)
	case !(math.Abs(c.PresencePenalty) <= math.MaxFloat32):
		return errors.Errorf("presence penalty %v is not a finite number", c.PresencePenalty)
	case !(math.Abs(c.FrequencyPenalty) <= math.MaxFloat32):
		return errors.Errorf("frequency penalty %v is not a finite number", c.FrequencyPenalty)
	case !(c.Temperature >= 0) || math.IsInf(c.Temperature, 0):
		return errors.Errorf("temperature %v is not a finite number of 0 or more", c.Temperature)
	case !(c.TopP >= 0 && c.TopP <= 1):
		return errors.Errorf("top-p %v is not between 0 and 1", c.TopP)
	case !(c.MinP >= 0 && c.MinP <= 1):
		return errors.Errorf("min-p %v is not between 0 and 1", c.MinP)
	}
	for id, bias := range c.Bias {
		if id < 0 || id >= All || !(bias <= math.MaxFloat32) {
			return errors.Errorf("logit bias %d=%v is not a token id with a finite number or -Inf", id, bias)
		}
	}
	return nil
}

// keeps returns how many tokens are left once they are ranked, or All.
func (c Config) keeps() int {
	switch {
	case c.Temperature == 0:
		return 1
	case c.TopK <= 0:
		return All
	}
	return min(c.TopK, All)
}
