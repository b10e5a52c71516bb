package dataset

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"math/rand/v2"

	"github.com/sluice/sluice/examples/llm"
)

// Batches deals all the examples into batches of up to so many tokens, in an order that depends only on the
// seed and the epoch. An example that has more is a batch by itself.
func (s Set) Batches(tokens int, seed uint64, epoch int) (batches [][]llm.Example) {
	held := 0
	for _, i := range rand.New(rand.NewPCG(seed, uint64(epoch))).Perm(len(s.Examples)) {
		e := s.Examples[i]
		if len(batches) == 0 || held+len(e.IDs) > tokens {
			batches, held = append(batches, nil), 0
		}
		batches[len(batches)-1], held = append(batches[len(batches)-1], e), held+len(e.IDs)
	}
	return batches
}

// Digest tells sets apart by their tokens, however their files are spelled.
func (s Set) Digest() string {
	sum := sha256.New()
	for _, e := range s.Examples {
		fmt.Fprintln(sum, e.IDs, e.Counted)
	}
	return hex.EncodeToString(sum.Sum(nil)[:16])
}

// Size is how much some examples hold.
type Size struct{ Tokens, Counted, Longest int }

// Measure returns the size of some examples.
func Measure(examples []llm.Example) (s Size) {
	for _, e := range examples {
		s = Size{s.Tokens + len(e.IDs), s.Counted + e.Targets(), max(s.Longest, len(e.IDs))}
	}
	return s
}
