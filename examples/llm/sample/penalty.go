package sample

import "math"

// A penalty changes the logits of some tokens: those with a bias, those in a window at the end of the
// text, and those that have been chosen.
type penalty struct {
	bias    map[int]float64
	rewards bool // some logit may rise

	factor float64
	window int           // in tokens; 0 if there is no repeat penalty
	recent []int32       // oldest first
	counts map[int32]int // of the ids in recent

	presence, frequency float64
	chosen              map[int32]int // empty if both are 0
}

func newPenalty(c Config) penalty {
	p := penalty{
		bias: c.Bias, factor: c.RepeatPenalty, window: c.RepeatLastN, counts: map[int32]int{},
		presence: c.PresencePenalty, frequency: c.FrequencyPenalty, chosen: map[int32]int{},
	}
	if p.factor == 0 || p.factor == 1 {
		p.window = 0
	} else if p.window < 0 {
		p.window = math.MaxInt
	}
	p.rewards = p.window > 0 && p.factor < 1 || p.presence < 0 || p.frequency < 0
	for _, bias := range p.bias {
		p.rewards = p.rewards || bias > 0
	}
	return p
}

// read adds a token to the text.
func (p *penalty) read(id int32) {
	if p.window == 0 {
		return
	}
	p.counts[id]++
	if p.recent = append(p.recent, id); len(p.recent) > p.window {
		oldest := p.recent[0]
		p.recent = p.recent[1:]
		if p.counts[oldest]--; p.counts[oldest] == 0 {
			delete(p.counts, oldest)
		}
	}
}

// choose adds a token that the sampler chose.
func (p *penalty) choose(id int32) {
	if p.read(id); p.presence != 0 || p.frequency != 0 {
		p.chosen[id]++
	}
}

// tokens returns a bound on how many logits change.
func (p *penalty) tokens() int { return len(p.bias) + len(p.counts) + len(p.chosen) }

// reach returns how far down the ranks a token may be that the penalty brings into the best k.
func (p *penalty) reach(k int) int {
	if p.rewards && p.tokens() > 0 { // which can lift any token
		return All
	}
	return k + min(p.tokens(), All-k)
}

// adjust returns a token's new logit. One that is not finite stays, and only a bias makes one so.
func (p *penalty) adjust(id int32, logit float32) float32 {
	x, bias := float64(logit), p.bias[int(id)]
	if !(math.Abs(x) <= math.MaxFloat32) {
		return logit
	} else if math.IsInf(bias, -1) {
		return ruledOut
	}
	if x += bias; p.counts[id] > 0 && x > 0 {
		x /= p.factor
	} else if p.counts[id] > 0 {
		x *= p.factor
	}
	if times := p.chosen[id]; times > 0 {
		x -= p.presence + p.frequency*float64(times)
	}
	return float32(max(-math.MaxFloat32, min(x, math.MaxFloat32)))
}

// adjustAll writes those logits that change to dst.
func (p *penalty) adjustAll(dst, logits []float32) {
	set := func(id int32) {
		if id >= 0 && int(id) < len(logits) {
			dst[id] = p.adjust(id, logits[id])
		}
	}
	for id := range p.bias {
		set(int32(id))
	}
	for id := range p.counts {
		set(id)
	}
	for id := range p.chosen {
		set(id)
	}
}
