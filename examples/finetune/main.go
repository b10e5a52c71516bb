// Finetune trains low-rank adapters for a language model whose experts stream from its checkpoint:
//
//	finetune -model PATH -data train.jsonl -save DIR
//
// With no -model it demonstrates experts that learn, on a small model of its own. docs/training.md has the rest.
package main

import (
	"cmp"
	"context"
	"io"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/finetune/internal/noughts"
	"github.com/sluice/sluice/examples/internal/cli"
)

func main() { cli.Main("finetune", run) }

func run(ctx context.Context, args []string, con cli.Console) (err error) {
	o, err := parseOptions(args, con.Out)
	if err != nil {
		return err
	}
	if o.Model == "" {
		return noughts.Run(ctx, o.demonstration(), con.Out)
	}
	s := &session{options: o, Console: con}
	defer func() { err = cmp.Or(err, s.close()) }()
	if err := s.prepare(ctx); ctx.Err() != nil {
		return errors.New("interrupted before the first step")
	} else if err != nil {
		return err
	}
	return s.train(ctx)
}

func (s *session) own(c io.Closer) { s.owned = append(s.owned, c) }

func (s *session) close() (err error) {
	for i := len(s.owned) - 1; i >= 0; i-- {
		err = cmp.Or(err, s.owned[i].Close())
	}
	return err
}
