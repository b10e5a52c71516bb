package engine

import "time"

// leastRows keeps prompts moving, however slow a step is.
const leastRows = 4

// A pacer learns from the steps how many rows of prompts one may take while others wait for a token.
//
// A step's time grows less than in proportion to its rows, which share the experts that they load. So
// scaling the rows by the time to spare approaches the target from below. Scaling down a step that was
// too long gives too many, so that can only lower them.
type pacer struct {
	target time.Duration
	decode time.Duration // of a step with no prompt, on average
	rows   int
	depth  int // the position in a prompt up to which so many rows are known to fit
}

// newPacer aims well under the longest pause, since steps vary.
func newPacer(pause time.Duration) pacer { return pacer{target: pause * 6 / 10, rows: 2 * leastRows} }

// reach prepares for a chunk that starts at some depth. Attention makes rows dearer there, so after a jump,
// as past a cached prefix, it assumes the worst.
func (p *pacer) reach(depth int) {
	const flat = 1024 // positions that cost a row less than all else does
	if depth > p.depth {
		p.rows, p.depth = max(p.rows*(p.depth+flat)/(depth+flat), leastRows), depth
	}
}

// record learns from a step whose deepest chunk ended at some depth.
func (p *pacer) record(promptRows, depth int, took time.Duration) {
	if promptRows == 0 {
		p.decode += (took - p.decode) / 4
		return
	}
	target := max(p.target, 2*p.decode) // where decoding is that slow, prompts get half of the time
	fitting := int(min(float64(promptRows)*float64(target)/float64(max(took, 1)), 1<<20))
	if took > target && fitting < p.rows || took <= target && fitting > p.rows {
		p.rows, p.depth = max(fitting, leastRows), depth
	}
}

// grace returns how long a step is worth delaying for one more job.
func (p *pacer) grace() time.Duration { return max(p.decode/2, 200*time.Microsecond) }
