// Package sample chooses the next token from a model's logits: greedily, or at
// random, with biases, penalties, a temperature, top-k, top-p and min-p, applied
// in that order. A choice takes time linear in the vocabulary, and most depend
// on only the few best logits: see [Sampler.Needs].
package sample

import (
	"cmp"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/ops"
)

// All is a count of tokens that no vocabulary exceeds.
const All = math.MaxInt32

// A Sampler serves one goroutine.
type Sampler struct {
	config     Config
	random     *rand.Rand
	penalty    penalty
	candidates []candidate
	adjusted   []float32
}

// New returns a sampler, or the error of [Config.Check].
func New(config Config) (*Sampler, error) {
	if err := config.Check(); err != nil {
		return nil, err
	}
	var seed [32]byte
	binary.LittleEndian.PutUint64(seed[:], config.Seed)
	return &Sampler{config: config, random: rand.New(rand.NewChaCha8(seed)), penalty: newPenalty(config)}, nil
}

// Start makes prompt the text so far, for the repeat penalty. Each choice then adds itself to it.
func (s *Sampler) Start(prompt []int) {
	s.penalty = newPenalty(s.config)
	for _, id := range prompt {
		s.penalty.read(int32(id))
	}
}

// Needs returns how many of the best logits the next choice depends on: 1 if it is greedy, else k,
// and one more for each token under a penalty or a bias; or [All].
func (s *Sampler) Needs() int { return s.penalty.reach(s.config.keeps()) }

// Next chooses a token, and leaves logits as they are. Among equal logits the
// lowest id ranks first. A logit of -Inf rules its token out; NaN and +Inf are
// errors, since they mean that the model has gone wrong.
func (s *Sampler) Next(logits []float32) (int, error) {
	if s.penalty.tokens() > 0 {
		s.adjusted = append(s.adjusted[:0], logits...)
		s.penalty.adjustAll(s.adjusted, logits)
		logits = s.adjusted
	}
	if err := s.gather(logits, s.config.keeps()); err != nil {
		return 0, err
	}
	return s.choose()
}

// NextOf makes the very choice that [Sampler.Next] would, from only the best tokens. There must be at
// least [Sampler.Needs] of them, or else all that have a chance.
func (s *Sampler) NextOf(best []ops.Candidate) (int, error) {
	s.candidates = s.candidates[:0]
	for _, c := range best {
		if !(c.Value <= math.MaxFloat32) {
			return 0, brokenLogit(int(c.Index), c.Value)
		} else if logit := s.penalty.adjust(c.Index, c.Value); logit > ruledOut {
			s.candidates = append(s.candidates, candidate{c.Index, logit})
		}
	}
	if s.config.keeps() == All { // then choose draws in the order given, and Next gives that of the ids
		slices.SortFunc(s.candidates, func(a, b candidate) int { return cmp.Compare(a.id, b.id) })
	}
	return s.choose()
}

var ruledOut = float32(math.Inf(-1))

func brokenLogit(id int, logit float32) error {
	return errors.Errorf("the logit of token %d is %v", id, logit)
}

// choose takes one of the candidates, whose logits are all finite.
func (s *Sampler) choose() (int, error) {
	kept := s.candidates
	if len(kept) == 0 {
		return 0, errors.New("no logit is finite")
	}
	if k := s.config.keeps(); k != All {
		kept = topK(kept, k)
		slices.SortFunc(kept, byRank)
	}
	id := s.draw(kept)
	s.penalty.choose(id)
	return int(id), nil
}

func (s *Sampler) draw(kept []candidate) int32 {
	best := kept[0]
	for _, c := range kept {
		if c.outranks(best) {
			best = c
		}
	}
	if len(kept) == 1 {
		return best.id
	}
	total := weigh(kept, best.value, s.config.Temperature)
	if p := s.config.TopP; p > 0 && p < 1 {
		kept, total = topP(kept, total, p)
	}
	if p := s.config.MinP; p > 0 {
		kept = slices.DeleteFunc(kept, func(c candidate) bool { return float64(c.value) < p })
		total = sum(kept)
	}
	left := s.random.Float64() * total
	for _, c := range kept {
		if left -= float64(c.value); left < 0 {
			return c.id
		}
	}
	return best.id // rounding left a sliver of the total to no token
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
