package noughts

import (
	"math/rand/v2"

	"gorgonia.org/tensor"
)

// A board is a noughts-and-crosses position as the player to move sees it: a bit for each square.
type board struct{ mine, theirs uint16 }

// The outcomes of perfect play, for the player to move.
const (
	lost = iota
	drawn
	won
	outcomes
)

const (
	squares  = 9
	features = 3 * squares // each is empty, mine or theirs
)

var lines = []uint16{0o007, 0o070, 0o700, 0o111, 0o222, 0o444, 0o421, 0o124}

// A position is a board that is still in play, with its outcome.
type position struct {
	board
	outcome int
}

// positions solves the game, and deals its positions into four fifths to learn and one to hold out.
func positions() (training, heldOut []position) {
	var all []position
	solved := map[board]int{}
	var solve func(b board) int
	solve = func(b board) int {
		for _, line := range lines {
			if b.theirs&line == line {
				return lost
			}
		}
		if b.mine|b.theirs == 1<<squares-1 {
			return drawn
		}
		if outcome, ok := solved[b]; ok {
			return outcome
		}
		best := lost
		for square := range squares {
			if move := uint16(1) << square; (b.mine|b.theirs)&move == 0 {
				best = max(best, won-solve(board{mine: b.theirs, theirs: b.mine | move}))
			}
		}
		solved[b], all = best, append(all, position{b, best})
		return best
	}
	solve(board{})
	rand.New(rand.NewPCG(1, 0)).Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	return all[len(all)/5:], all[:len(all)/5]
}

// batch depends on the step and the attempt at it alone, so a resumed run sees what an unbroken one would.
func batch(training []position, step, attempt int) []position {
	rng, chosen := rand.New(rand.NewPCG(2+uint64(attempt)<<32, uint64(step))), make([]position, batchSize)
	for i := range chosen {
		chosen[i] = training[rng.IntN(len(training))]
	}
	return chosen
}

// encode returns the boards and their outcomes, one-hot.
func encode(positions []position) (boards, labels *tensor.Dense) {
	x, y := make([]float32, len(positions)*features), make([]float32, len(positions)*outcomes)
	for i, p := range positions {
		for square := range squares {
			x[i*features+3*square+int(p.mine>>square&1+2*(p.theirs>>square&1))] = 1
		}
		y[i*outcomes+p.outcome] = 1
	}
	return dense(x, len(positions), features), dense(y, len(positions), outcomes)
}

func dense(values []float32, shape ...int) *tensor.Dense {
	return tensor.New(tensor.WithShape(shape...), tensor.WithBacking(values))
}
