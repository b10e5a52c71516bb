package sample

import "math"

// A penalty makes the tokens in a window at the end of the text less likely.
type penalty struct {
	factor float64
	window int           // in tokens; 0 if there is no penalty
	recent []int32       // oldest first
	counts map[int32]int // of the ids in recent
}

func newPenalty(c Config) penalty {
	p := penalty{factor: c.RepeatPenalty, window: c.RepeatLastN, counts: map[int32]int{}}
	if p.factor == 0 || p.factor == 1 {
		p.window = 0
	} else if p.window < 0 {
		p.window = math.MaxInt
	}
	return p
}

func (p *penalty) add(id int32) {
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

// reach returns how far down the ranks a token may be that the penalty brings into the best k.
func (p *penalty) reach(k int) int {
	if p.factor < 1 && len(p.counts) > 0 { // a reward, which can lift any token
		return All
	}
	return k + min(len(p.counts), All-k)
}

func (p *penalty) apply(candidates []candidate) {
	if len(p.counts) == 0 {
		return
	}
	for i, c := range candidates {
		if p.counts[c.id] == 0 {
			continue
		}
		logit := float64(c.value)
		if logit > 0 {
			logit /= p.factor
		} else {
			logit *= p.factor
		}
		candidates[i].value = float32(max(-math.MaxFloat32, min(logit, math.MaxFloat32)))
	}
}
