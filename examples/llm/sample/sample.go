// Package sample chooses the next token from a model's logits: greedily, or at
// random with a temperature, top-k and top-p, applied in that order. A choice
// takes time linear in the vocabulary, and nothing is sorted.
package sample

import (
	"encoding/binary"
	"math"
	"math/rand/v2"

	"github.com/pkg/errors"
)

// Config says how to choose. Its zero value is greedy.
type Config struct {
	Temperature float64 // divides the logits; 0 takes the highest
	TopK        int     // keeps the k likeliest tokens; 0 keeps all
	TopP        float64 // keeps the fewest tokens that hold this share of the probability; 0 and 1 keep all
	Seed        uint64  // the same seed and logits give the same choices
}

// A Sampler serves one goroutine.
type Sampler struct {
	config     Config
	random     *rand.Rand
	candidates []candidate
}

// New returns a sampler, or an error that names the setting that is out of range.
func New(config Config) (*Sampler, error) {
	switch {
	case !(config.Temperature >= 0) || math.IsInf(config.Temperature, 0):
		return nil, errors.Errorf("temperature %v is not a finite number of 0 or more", config.Temperature)
	case config.TopK < 0:
		return nil, errors.Errorf("top-k %d is negative", config.TopK)
	case !(config.TopP >= 0 && config.TopP <= 1):
		return nil, errors.Errorf("top-p %v is not between 0 and 1", config.TopP)
	}
	var seed [32]byte
	binary.LittleEndian.PutUint64(seed[:], config.Seed)
	return &Sampler{config: config, random: rand.New(rand.NewChaCha8(seed))}, nil
}

// Next chooses a token, and leaves logits as they are. Among equal logits the
// lowest id ranks first. A logit of -Inf rules its token out; NaN and +Inf are
// errors, since they mean that the model has gone wrong.
func (s *Sampler) Next(logits []float32) (int, error) {
	best, err := highest(logits)
	if err != nil || s.config.Temperature == 0 {
		return best, err
	}
	kept := s.topK(logits)
	total := weigh(kept, logits[best], s.config.Temperature)
	if p := s.config.TopP; p > 0 && p < 1 {
		kept, total = topP(kept, total, p)
	}
	left := s.random.Float64() * total
	for _, c := range kept {
		if left -= float64(c.value); left < 0 {
			return int(c.id), nil
		}
	}
	return best, nil // rounding left a sliver of the total to no token
}

// highest returns the index of the highest logit.
func highest(logits []float32) (int, error) {
	best, top := -1, float32(math.Inf(-1))
	for i := above(logits, 0, top); i < len(logits); i = above(logits, i+1, top) {
		best, top = i, logits[i]
		if !(top <= math.MaxFloat32) {
			return 0, errors.Errorf("the logit of token %d is %v", i, top)
		}
	}
	if best < 0 {
		return 0, errors.Errorf("none of %d logits is finite", len(logits))
	}
	return best, nil
}

// above returns the first index from i on whose logit is over floor or NaN, or
// len(logits). Nearly all of a choice's time is spent here, hence the unrolling.
func above(logits []float32, i int, floor float32) int {
	for ; i+8 <= len(logits); i += 8 {
		v := (*[8]float32)(logits[i : i+8])
		if v[0] <= floor && v[1] <= floor && v[2] <= floor && v[3] <= floor &&
			v[4] <= floor && v[5] <= floor && v[6] <= floor && v[7] <= floor {
			continue
		}
		break
	}
	for i < len(logits) && logits[i] <= floor {
		i++
	}
	return i
}

// weigh turns logits into weights, of which the highest is 1, and sums them.
func weigh(candidates []candidate, top float32, temperature float64) (total float64) {
	scale := min(math.Log2E/temperature, math.MaxFloat64)
	for i := range candidates {
		c := &candidates[i]
		c.value = float32(exp2((float64(c.value) - float64(top)) * scale))
		total += float64(c.value)
	}
	return total
}

// exp2 is 2^x for x <= 0, to a few parts in ten million, and 0 for what no draw
// could reach. It is several times faster than math.Exp2.
func exp2(x float64) float64 {
	if !(x > -100) {
		return 0
	}
	n := int64(x - 0.5)
	r := (x - float64(n)) * math.Ln2
	series := 1 + r*(1+r*(1.0/2+r*(1.0/6+r*(1.0/24+r*(1.0/120+r*(1.0/720))))))
	return series * math.Float64frombits(uint64(n+1023)<<52)
}
