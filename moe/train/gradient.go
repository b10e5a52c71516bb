package train

import (
	"math"
	"slices"
	"sync"

	"github.com/sluice/sluice/internal/kernel/cpu"
	"github.com/sluice/sluice/moe/train/internal/descent"
)

const (
	// A tile is rows whose gradient is made and used up while it is in the core's cache.
	tileValues = 16 << 10
	tileRows   = 12 // it has a multiple of these, which the kernels take whole
	slabTiles  = 8  // make one task
	slabValues = slabTiles * tileValues

	// heldTokens is the most tokens that a gradient keeps as factors, past which they would not stay
	// in the cache while a tile is made.
	heldTokens = 256
)

// A gradient says what an expert's share of a part's gradient array holds, if anything.
//
// For a few tokens that is their factors: a row for each, of the gradient of the matrix's output and
// then its input. A step multiplies them a tile at a time, so the matrix's gradient is never written
// anywhere. More tokens, or a gradient that arrives whole, turn the share into a sum.
type gradient struct {
	mu     sync.Mutex
	tokens int // rows of factors
	summed int // values of the sum so far: the rest count as zero
}

func (g *gradient) empty() bool { return g.tokens == 0 && g.summed == 0 }
func (g *gradient) clear()      { g.tokens, g.summed = 0, 0 }

// addValues adds to an expert's gradient, from the value at index start on.
func (p *part) addValues(expert, start int, values []float32) error {
	g, sum := &p.gradients[expert], p.of(p.gradient, expert)
	g.mu.Lock()
	defer g.mu.Unlock()
	if err := p.multiplyOut(expert); err != nil {
		return err
	}
	clear(sum[min(g.summed, start):start])
	old := max(g.summed, start)
	g.summed = max(g.summed, start+len(values))
	return spread(ceilDiv(len(values), slabValues), func(slab int) error {
		lo := start + slab*slabValues
		hi := min(lo+slabValues, start+len(values))
		mid := min(max(old, lo), hi)
		descent.Add(sum[lo:mid], values[lo-start:mid-start])
		copy(sum[mid:hi], values[mid-start:])
		return nil
	})
}

// addFactors adds gradᵀ·x to an expert's gradient.
func (p *part) addFactors(expert int, grad, x []float32) error {
	g, share := &p.gradients[expert], p.of(p.gradient, expert)
	g.mu.Lock()
	defer g.mu.Unlock()
	tokens, stride := len(x)/p.cols, p.rows+p.cols
	if g.summed == 0 && g.tokens+tokens <= min(p.size()/stride, heldTokens) {
		p.interleave(share[g.tokens*stride:], grad, x)
		g.tokens += tokens
		return nil
	}
	if err := p.multiplyOut(expert); err != nil {
		return err
	}
	factors := make([]float32, tokens*stride)
	p.interleave(factors, grad, x)
	return p.addProduct(expert, factors)
}

func (p *part) interleave(factors, grad, x []float32) {
	for token := range len(x) / p.cols {
		row := factors[token*(p.rows+p.cols):]
		copy(row[:p.rows], grad[token*p.rows:])
		copy(row[p.rows:][:p.cols], x[token*p.cols:])
	}
}

// multiplyOut replaces an expert's factors, if it has any, with their product.
func (p *part) multiplyOut(expert int) error {
	g := &p.gradients[expert]
	if g.tokens == 0 {
		return nil
	}
	factors := slices.Clone(p.factors(expert))
	g.tokens = 0
	return p.addProduct(expert, factors)
}

func (p *part) addProduct(expert int, factors []float32) error {
	g, sum := &p.gradients[expert], p.of(p.gradient, expert)
	add := g.summed > 0
	if add {
		clear(sum[g.summed:])
	}
	g.summed = len(sum)
	return spread(p.slabs(), func(slab int) error {
		p.eachTile(slab, func(lo, hi int) { p.multiply(sum[lo:hi], lo, factors, add) })
		return nil
	})
}

func (p *part) factors(expert int) []float32 {
	return p.of(p.gradient, expert)[:p.gradients[expert].tokens*(p.rows+p.cols)]
}

// multiply computes the tile of a product that starts at the value lo.
func (p *part) multiply(tile []float32, lo int, factors []float32, add bool) {
	stride := p.rows + p.cols
	cpu.Outer(tile, factors[lo/p.cols:], factors[p.rows:], len(factors)/stride, p.cols, stride, add)
}

func (p *part) tileSize() int { return ceilDiv(tileValues, tileRows*p.cols) * tileRows * p.cols }
func (p *part) slabs() int    { return ceilDiv(p.size(), slabTiles*p.tileSize()) }

// eachTile calls f with the range of values in each tile of a slab.
func (p *part) eachTile(slab int, f func(lo, hi int)) {
	size := p.tileSize()
	for lo, end := slab*slabTiles*size, min((slab+1)*slabTiles*size, p.size()); lo < end; lo += size {
		f(lo, min(lo+size, end))
	}
}

var tiles = sync.Pool{New: func() any { return new([]float32) }}

// gradientBound returns at least the size of every value of an expert's gradient, without multiplying
// its factors: a·b is at most half of a²+b², and the other half covers rounding.
func (p *part) gradientBound(expert int) float64 {
	g := &p.gradients[expert]
	if g.tokens > 0 {
		return descent.SumSquares(p.factors(expert))
	}
	return math.Sqrt(descent.SumSquares(p.of(p.gradient, expert)[:g.summed]))
}

// visit calls f for each tile in one slab of an expert. Only f touches the weights and moments.
func (p *part) visit(expert, slab int, f update[float32]) {
	g, sum, weights := &p.gradients[expert], p.of(p.gradient, expert), p.of(p.weights, expert)
	tile := tiles.Get().(*[]float32)
	defer tiles.Put(tile)
	moments := make([][]float32, len(p.moments))
	p.eachTile(slab, func(lo, hi int) {
		grad := sum[lo:hi]
		if g.tokens > 0 {
			*tile = slices.Grow((*tile)[:0], hi-lo)
			grad = (*tile)[:hi-lo]
			p.multiply(grad, lo, p.factors(expert), false)
		} else {
			clear(sum[min(max(g.summed, lo), hi):hi])
		}
		for i, a := range p.moments {
			moments[i] = p.of(a, expert)[lo:hi]
		}
		f(weights[lo:hi], grad, moments)
	})
}
