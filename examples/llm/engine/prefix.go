package engine

import (
	"cmp"
	"slices"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/examples/llm/chat"
)

const (
	// mostPrefixes bounds the time that a search of the cache takes from a step.
	mostPrefixes = 128
	// leastBranch is how many tokens two prompts must share, for one to wait for the other, or for the
	// recurrent state after them to be cached.
	leastBranch = 32
)

// A prefixCache keeps sequences that no job needs any more, for prompts that start alike.
type prefixCache struct {
	size    llm.KVSize
	entries []prefix // the latest used last
	bytes   int
}

type prefix struct {
	seq   *llm.Sequence
	ids   []int
	bytes int
}

// An offer is a sequence, and how many of its first tokens a job wants.
type offer struct {
	seq    *llm.Sequence
	tokens int
}

func (c *prefixCache) offers(wanted []int) (offers []offer) {
	for _, p := range c.entries {
		offers = append(offers, offer{p.seq, chat.CommonPrefix(p.ids, wanted)})
	}
	return offers
}

// fork returns the longest sequence that can be made from an offer, or nil, and the most tokens offered.
// Those may be more, as recurrent state and windows go back only to a snapshot.
func (c *prefixCache) fork(offers []offer) (best *llm.Sequence, most int) {
	slices.SortStableFunc(offers, func(a, b offer) int { return cmp.Compare(b.tokens, a.tokens) })
	var source *llm.Sequence
	for _, o := range offers {
		if most = max(most, o.tokens); o.tokens <= length(best) {
			break
		}
		seq := forkAt(o.seq, o.tokens)
		if length(seq) > length(best) {
			best, seq, source = seq, best, o.seq
		}
		if seq != nil {
			free(seq)
		}
	}
	if i := slices.IndexFunc(c.entries, func(p prefix) bool { return p.seq == source }); i >= 0 && 2*length(best) >= len(c.entries[i].ids) {
		c.touch(i)
	}
	return best, most
}

func length(seq *llm.Sequence) int {
	if seq == nil {
		return 0
	}
	return seq.Len()
}

// forkAt returns a sequence with as many of another's first n tokens as it can keep, or nil for none.
func forkAt(seq *llm.Sequence, n int) *llm.Sequence {
	fork, err := seq.Fork()
	if err != nil {
		return nil
	}
	if kept, err := fork.Rewind(n); kept == 0 || err != nil {
		free(fork)
		return nil
	}
	return fork
}

// keep caches the first n tokens of a sequence, which stays the caller's. Call trim before the next step.
func (c *prefixCache) keep(seq *llm.Sequence, n int) {
	fork := forkAt(seq, n)
	if fork == nil {
		return
	}
	added := prefix{fork, fork.IDs(), c.size.Bytes(fork.Len())}
	if i := slices.IndexFunc(c.entries, func(p prefix) bool { return c.covers(p, added) }); i >= 0 {
		c.touch(i)
		free(fork)
		return
	}
	c.drop(func(p prefix) bool { return c.covers(added, p) })
	c.entries, c.bytes = append(c.entries, added), c.bytes+added.bytes
}

// covers reports whether a serves every prompt that b does.
func (c *prefixCache) covers(a, b prefix) bool {
	return chat.CommonPrefix(a.ids, b.ids) == len(b.ids) && (len(a.ids) == len(b.ids) || !c.size.Forgets())
}

func (c *prefixCache) touch(i int) {
	p := c.entries[i]
	c.entries = append(slices.Delete(c.entries, i, i+1), p)
}

// trim drops the sequences that were used least recently, until the rest take no more than so many bytes.
func (c *prefixCache) trim(bytes int) {
	for len(c.entries) > mostPrefixes || len(c.entries) > 0 && c.bytes > bytes {
		oldest := c.entries[0].seq
		c.drop(func(p prefix) bool { return p.seq == oldest })
	}
}

func (c *prefixCache) drop(match func(prefix) bool) {
	c.entries = slices.DeleteFunc(c.entries, func(p prefix) bool {
		if !match(p) {
			return false
		}
		free(p.seq)
		c.bytes -= p.bytes
		return true
	})
}
