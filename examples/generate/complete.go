package main

import (
	"context"
	"encoding/binary"
	"math"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/internal/cli"
	"github.com/sluice/sluice/examples/llm/engine"
)

// leastContext is the context that a completion gets even if it needs less, and
// the room for its tokens when -n sets no limit.
const leastContext = 4096

// complete continues one prompt.
func (s *session) complete(ctx context.Context) error {
	prompt, err := s.encode()
	if err != nil {
		return err
	}
	s.loading = s.ckpt.Options(s.completionContext(len(prompt.IDs)))
	if err := s.admit("the prompt", prompt.IDs); err != nil {
		return err
	}
	if err := s.load(ctx); err != nil {
		return err
	}
	t, err := s.continuePrompt(ctx, prompt)
	if err != nil || s.json {
		return err
	}
	return s.report(t)
}

func (s *session) completionContext(prompt int) int {
	if s.tokens == noLimit {
		return prompt + leastContext
	}
	return max(leastContext, prompt+min(s.tokens, math.MaxInt32))
}

func (s *session) encode() (engine.Prompt, error) {
	if s.Given("ids") {
		return engine.Prompt{IDs: s.ids}, nil
	}
	if _, err := s.files.Tokenizer(); err != nil {
		return engine.Prompt{}, errors.Errorf("%v; -ids works without it", err)
	}
	prompt, err := s.files.Encode(s.prompt)
	return prompt, errors.Wrap(err, "prompt")
}

func (s *session) continuePrompt(ctx context.Context, prompt engine.Prompt) (*turn, error) {
	settings, w := s.settings(), s.newWriter()
	if s.logitsFile != nil {
		settings.PromptLogits = func(rows []float32) error {
			return errors.Wrap(binary.Write(s.logitsFile, binary.LittleEndian, rows), "-logits")
		}
	}
	// A script that gave a prompt wants only what is new; a reader wants it whole.
	if !s.Given("ids") && (!s.prompted || cli.IsTerminal(s.Out)) {
		w.opening = s.prompt
	}
	t, err := s.generate(ctx, prompt, settings, w)
	s.cutShort = t.prefill.tokens == 0
	return t, err
}
