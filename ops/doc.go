// Package ops puts Mixture-of-Experts layers into Gorgonia graphs, and streams their experts
// through whatever memory there is.
//
// A [Runtime] owns a device, its memory and one expert cache. It loads layers and weights, which
// any number of graphs on any number of goroutines may then share:
//
//	rt, err := ops.NewRuntime(ops.ExpertMemory(4 << 30))
//	defer rt.Close()
//	ckpt, err := checkpoint.Open("model.gguf")
//	layer, err := rt.LoadMoE(ckpt, 3)
//	y, err := ops.MoE(x, layer)
//	err = gorgonia.NewTapeMachine(g).RunAll()
//
// # Where values live
//
// An op's result lives where its inputs do. Given host tensors, it returns a fresh *tensor.Dense,
// which works on any machine beside any stock op. Between [Upload] and [Download] values stay on
// the device, and such a graph runs on a [Machine].
//
// # Shapes and types
//
// The last dimension of a value is its features, and those before it count tokens: (hidden),
// (tokens, hidden) and (batch, sequence, hidden) all work. The count comes from the value at each
// run, and may be zero; a [Feed] is an input whose count can change. Nodes may be float32 or
// float64. The arithmetic is float32 either way.
package ops
