// Replaymodel writes a full-size GGUF whose greedy decoding from id 0 routes as a trace says, so
// that any engine can be timed on real routing without the real weights.
//
// Usage:
//
//	replaymodel [-width 768] model.trace.gz out.gguf
//
// Layers, experts and top-k are the trace's, other shapes are Qwen3-30B-A3B's, and the weights are
// random, in the types of Q4_K_M. It replays the trace's first 2,048 tokens, and has no tokenizer.
package main

import (
	"flag"
	"fmt"
	"os"

	"github.com/sluice/sluice/bench/internal/replay"
)

func main() {
	shape := replay.Full
	flag.IntVar(&shape.Width, "width", shape.Width, "the width of an expert")
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: replaymodel [flags] model.trace.gz out.gguf")
		flag.PrintDefaults()
	}
	if flag.Parse(); flag.NArg() != 2 {
		flag.Usage()
		os.Exit(2)
	}
	if err := run(flag.Arg(0), flag.Arg(1), shape); err != nil {
		fmt.Fprintln(os.Stderr, "replaymodel:", err)
		os.Exit(1)
	}
}

func run(tracePath, out string, shape replay.Shape) error {
	trace, err := os.Open(tracePath)
	if err != nil {
		return err
	}
	defer trace.Close()
	return replay.Create(out, trace, shape)
}
