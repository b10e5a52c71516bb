package llm

import "github.com/sluice/sluice/moe"

// An origin says where a weight's rows and columns are in a module as transformers has it.
type origin struct {
	module          string // by GGUF's name
	outputs, inputs int
	view            moe.View
}

// originOf undoes what converters do to a module's layout.
func (b block) originOf(module string, rows rowSet, inputs int) origin {
	o := origin{module, rows.stored, inputs, moe.View{Rows: rows.list()}}
	reorder := func(from func(row int) int) {
		for i, row := range o.view.Rows {
			o.view.Rows[i] = from(row)
		}
	}
	switch a, net := b.attention(), b.decoder.DeltaNet; {
	case (module == "attn_q" || module == "attn_k") && a.Rope.Interleaved && b.decoder.Latent.Rank == 0:
		reorder(func(row int) int { return row/a.HeadDim*a.HeadDim + row%2*a.HeadDim/2 + row%a.HeadDim/2 })
	case b.config.Family == "qwen3_next" && module == "attn_qkv":
		return b.originOf("ssm_in", deltaGroups(net).rows("", 0, 1, 2), inputs)
	case b.config.Family == "qwen3_next" && module == "attn_gate":
		return b.originOf("ssm_in", deltaGroups(net).rows("", 3), inputs)
	case !net.Tiled:
	case module == "attn_qkv":
		reorder(b.untile(2*net.KeyHeads*net.KeyDim, net.ValueDim))
	case module == "attn_gate":
		reorder(b.untile(0, net.ValueDim))
	case module == "ssm_alpha" || module == "ssm_beta":
		reorder(b.untile(0, 1))
	case module == "ssm_out":
		for col := range inputs {
			o.view.Columns = append(o.view.Columns, b.untile(0, net.ValueDim)(col))
		}
	}
	return o
}

// untile returns a function that finds where a value lay before its heads, which start at first, were tiled.
func (b block) untile(first, width int) func(int) int {
	keyHeads, heads := b.decoder.DeltaNet.KeyHeads, b.decoder.DeltaNet.ValueHeads
	return func(i int) int {
		if i < first {
			return i
		}
		head := (i - first) / width
		return i + (head%keyHeads*(heads/keyHeads)+head/keyHeads-head)*width
	}
}
