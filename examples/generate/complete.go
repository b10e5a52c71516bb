package main

import (
	"context"
	"encoding/binary"
	"math"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/internal/cli"
	"github.com/sluice/sluice/examples/llm"
)

// leastContext is the context that a completion gets even if it needs less, and
// the room for its tokens when -n sets no limit.
const leastContext = 4096

// complete continues one prompt.
func (s *session) complete(ctx context.Context) (err error) {
	if err := s.readPrompt(ctx); err != nil {
		return err
	}
	t := &turn{}
	if t.prompt, err = s.promptIDs(); err != nil {
		return err
	}
	s.setCapacity(s.completionContext(len(t.prompt)))
	if err := s.admit("the prompt", t.prompt); err != nil {
		return err
	}
	if err := s.load(ctx); err != nil {
		return err
	}
	w := s.newWriter(t, t.prompt)
	if err := t.finish(ctx, w, s.continuePrompt(ctx, t, w)); err != nil {
		return err
	}
	if s.json {
		return s.printJSON(t)
	}
	return s.report(t)
}

func (s *session) completionContext(prompt int) int {
	if s.tokens == noLimit {
		return prompt + leastContext
	}
	return max(leastContext, prompt+min(s.tokens, math.MaxInt32))
}

func (s *session) promptIDs() ([]int, error) {
	if s.Given("ids") {
		return s.ids, nil
	}
	if s.tok == nil {
		return nil, errors.Errorf("%v; -ids works without it", s.noText)
	}
	ids, err := s.tok.EncodePrompt(s.prompt)
	return ids, errors.Wrap(err, "prompt")
}

// saveLogits returns the option, if any, that writes the prompt's logits.
func (s *session) saveLogits() []llm.AppendOption {
	if s.logitsFile == nil {
		return nil
	}
	return []llm.AppendOption{llm.AllLogits(func(rows []float32) error {
		return errors.Wrap(binary.Write(s.logitsFile, binary.LittleEndian, rows), "-logits")
	})}
}

func (s *session) continuePrompt(ctx context.Context, t *turn, w *writer) error {
	logits, err := s.prefill(ctx, t, t.prompt, s.saveLogits()...)
	if err != nil {
		s.cutShort = true
		return err
	}
	// A script that gave a prompt wants only what is new; a reader wants it whole.
	if !s.Given("ids") && (!s.Given("prompt") && !s.piped || cli.IsTerminal(s.Out)) {
		if err := w.show(s.prompt); err != nil {
			return err
		}
	}
	return s.generate(ctx, t, logits, w)
}
