// Package bench measures Sluice: whole models at several budgets, and each part beside what a
// program would otherwise do. It has no API.
//
//	go test -run NONE -bench . ./bench
//
// The benchmarks run on the GPU in a build with the tag gpu, and otherwise on the CPU. Those of
// whole models first write a replay model, which has random weights but routes as a trained model
// did. By default it is small and follows gopher-moe. These flags change that:
//
//	-trace FILE  replay this routing trace
//	-full        use the shapes of Qwen3-30B-A3B
//	-width N     make experts this wide
//	-dir DIR     write the model there, and not in the temporary directory
//	-model FILE  use a replay model that bench/cmd/replaymodel has written
//	-tokens N    decode at most this many tokens
//
// docs/performance.md explains the metrics and has the figures.
package bench
