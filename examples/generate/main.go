// Generate writes text with a Mixture-of-Experts model whose experts need not
// fit in memory. With no arguments it runs a small embedded model that writes
// Go, with a quarter of its experts resident.
//
//	generate -model Qwen3-30B-A3B-Q4_K_M.gguf -expert-memory 25% -chat
//
// Run it with -h for its flags.
package main

import (
	"context"
	"flag"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/internal/cli"
)

func main() { cli.Main("generate", run) }

func run(ctx context.Context, args []string, con cli.Console) (err error) {
	opts, err := parseOptions(args, con.Out)
	if errors.Is(err, flag.ErrHelp) {
		return nil
	} else if err != nil {
		return err
	}
	con.NoProgress = opts.json
	s := newSession(opts, con)
	defer s.close(&err)
	if err := s.openTerminal(ctx); err != nil {
		return err
	}
	if err := s.openModel(ctx); err != nil {
		return err
	}
	if opts.info {
		return s.describe()
	}
	if err := s.readPrompt(ctx); err != nil {
		return err
	}
	if opts.chat {
		return s.converse(ctx)
	}
	return s.complete(ctx)
}
