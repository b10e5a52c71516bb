package llm

import "github.com/sluice/sluice/ops"

// A block builds the parts of one layer. Its methods take the names that GGUF gives the layer's
// modules, such as "attn_norm".
type block struct {
	*builder
	index  int
	prefix string
}

func (b block) has(tensor string) bool { return b.weights.ckpt.Has(b.prefix + tensor) }

func (b block) vector(tensor string, shape ...int) *ops.Weight {
	return b.weights.vector(b.prefix+tensor, shape...)
}

func (b block) embed(ids node) node {
	table := b.weights.matrix("token_embd", allRows(b.config.Vocabulary), b.config.Hidden)
	b.ids = b.op(func() (node, error) { return ops.Upload(ids, b.rt) })
	return b.op(func() (node, error) { return ops.Embed(b.ids, table) })
}

// linear maps inputs values to outputs, and adds the module's bias if it has one.
func (b block) linear(module string, x node, outputs, inputs int) node {
	return b.linearRows(module, x, allRows(outputs), inputs)
}

func (b block) linearRows(module string, x node, rows rowSet, inputs int) node {
	return b.linearWithin(module, rows, module, rows, x, inputs)
}

// linearWithin applies rows of a module that the file has as other rows of another.
func (b block) linearWithin(stored string, storedRows rowSet, module string, rows rowSet, x node, inputs int) node {
	w := b.weights.matrix(b.prefix+stored, storedRows, inputs)
	if b.surveying() {
		b.adapt(b.prefix+stored+storedRows.label, b.originOf(module, rows, inputs))
	}
	return b.op(func() (node, error) { return ops.Linear(x, w) })
}

// linearPair applies two modules to x. Some files store them as a third, one after the other.
func (b block) linearPair(joined, first, second string, x node, firstRows, secondRows, inputs int) (node, node) {
	if !b.has(joined + ".weight") {
		return b.linear(first, x, firstRows, inputs), b.linear(second, x, secondRows, inputs)
	}
	both := grouping{1, []int{firstRows, secondRows}}
	return b.linearWithin(joined, both.rows(first, 0), first, allRows(firstRows), x, inputs),
		b.linearWithin(joined, both.rows(second, 1), second, allRows(secondRows), x, inputs)
}

// norm is the RMS norm of the residual stream.
func (b block) norm(module string, x node) node { return b.normOver(module, x, b.config.Hidden) }

// normOver is the RMS norm of each run of width values.
func (b block) normOver(module string, x node, width int) node {
	return b.normBy(b.vector(module+".weight", width), x, b.decoder.NormEps)
}

func (b block) normBy(w *ops.Weight, x node, eps float32) node {
	return b.op(func() (node, error) { return ops.RMSNorm(x, w, eps) })
}

// experts is the layer's feed-forward part: its routed and shared experts, or its dense network.
func (b block) experts(x node) node {
	return b.op(func() (node, error) { return ops.MoE(x, b.Model.experts[b.index]) })
}

func (b block) add(x, y node) node { return b.op(func() (node, error) { return ops.Add(x, y) }) }

func (b block) scale(x node, factor float32) node {
	if factor == 1 {
		return x
	}
	return b.op(func() (node, error) { return ops.Scale(x, factor) })
}
