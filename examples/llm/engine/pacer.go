package engine

import "time"

// leastRows keeps prompts moving, however slow a step is.
const leastRows = 4

// A pacer learns from the steps how many rows of prompts one may take while others wait for a token.
//
// A step's time grows less than in proportion to its rows, which share the experts that they load. So
// scaling the rows by the time to spare approaches the target from below.
type pacer struct {
	target time.Duration
	decode time.Duration // of a step with no prompt, on average
	rows   int
}

// newPacer aims well under the longest pause, since steps vary.
func newPacer(pause time.Duration) pacer { return pacer{target: pause * 6 / 10, rows: 2 * leastRows} }

func (p *pacer) record(promptRows int, took time.Duration) {
	if promptRows == 0 {
		p.decode += (took - p.decode) / 4
		return
	}
	target := max(p.target, 2*p.decode) // where decoding is that slow, prompts get half of the time
	fitting := int(min(float64(promptRows)*float64(target)/float64(max(took, 1)), 1<<20))
	if took > target || fitting > p.rows {
		p.rows = max(fitting, leastRows)
	}
}

// grace returns how long a step is worth delaying for one more job.
func (p *pacer) grace() time.Duration { return max(p.decode/2, 200*time.Microsecond) }
