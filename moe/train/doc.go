// Package train makes experts trainable when they, and their optimiser's state, do not fit in memory.
//
// A [Store] keeps float32 experts in a working file. Its layers run like any others, and each
// backward pass through one adds to the gradients of the experts that saw tokens. [Store.Step]
// updates those experts, and no others:
//
//	store, err := train.New(dir, train.AdamW{Rate: 1e-3}, description)
//	defer store.Close()
//	layer, err := rt.NewMoE(store.Layers()[0])
//	// Build a graph with the layer, and call gorgonia.Grad. Then, for each batch:
//	err = machine.Run(ctx)
//	err = store.Step()
//
// The graph's other parameters can stay with a stock solver. Or pass each to Step as a [Tensor],
// and the store's optimiser trains them too. Its state, unlike a stock solver's, is part of what
// [Store.Save] writes and [Resume] reads.
package train
