package main

import (
	"context"
	"fmt"
	"iter"
	"strings"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm/engine"
)

// converse answers each line of input, until that ends or the user leaves.
func (s *session) converse(ctx context.Context) error {
	s.loading = s.ckpt.Options(engine.DefaultContext)
	c := &conversation{session: s}
	if _, _, err := c.ask(ctx, "?"); ctx.Err() != nil { // to fail before the weights are read
		return errors.New("interrupted while trying the chat template")
	} else if err != nil {
		return err
	}
	if err := s.load(ctx); err != nil {
		return err
	}
	if s.terminal != nil {
		s.remark("Ctrl-C stops a reply, /clear starts again, and /bye ends the chat")
	}
	if s.prompted {
		if err := c.answer(ctx, s.prompt); err != nil {
			return err
		}
	}
	if err := c.follow(ctx); err != nil || s.json {
		return err
	}
	return s.report(&c.total)
}

// follow does what each line of input says.
func (c *conversation) follow(ctx context.Context) error {
	for line, err := range c.input(ctx) {
		switch command := strings.ToLower(strings.TrimSpace(line)); {
		case err != nil:
		case command == "/bye":
			return nil
		case command == "/clear":
			c.history = nil
			c.remark("the conversation is cleared")
		case command != "":
			err = c.answer(ctx, line)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *session) input(ctx context.Context) iter.Seq2[string, error] {
	if s.terminal != nil {
		return s.typedLines(ctx)
	}
	return func(yield func(string, error) bool) { // a message that is already in the pipe must be seen to go unanswered
		reading, stop := context.WithCancel(context.WithoutCancel(ctx))
		defer stop()
		defer context.AfterFunc(ctx, func() { time.AfterFunc(100*time.Millisecond, stop) })()
		s.typedLines(reading)(yield)
	}
}

// answer replies to a message. On a terminal, one that is refused or interrupted does not end the chat.
func (c *conversation) answer(ctx context.Context, message string) error {
	if c.terminal != nil {
		var done func()
		ctx, done = c.Interruptible(ctx)
		defer done()
	}
	prompt, dropped, err := c.ask(ctx, message)
	if ctx.Err() != nil {
		err = errors.New("interrupted")
	}
	if err != nil && c.terminal == nil {
		return errors.Wrapf(err, "message %d is unanswered", c.answered+1)
	} else if err != nil {
		c.Complain(err) // the conversation is as it was
		return nil
	}
	if dropped > 0 {
		c.remark("the context of %d tokens is nearly full: dropped the oldest %d of %d turns", c.loading.Context, dropped, len(c.history)/2)
	}
	t, err := c.generate(ctx, prompt, c.settings(), c.newWriter())
	if err != nil {
		return err
	}
	c.total.add(t)
	c.answered++
	if c.remember(dropped, message, t); t.stop == interrupted && c.terminal != nil {
		c.remark("interrupted")
	} else if t.stop == engine.FullContext && !c.json {
		c.remark("the reply has filled the context")
	}
	return nil
}

// remark tells the user something that is no part of the conversation.
func (s *session) remark(format string, args ...any) {
	fmt.Fprintf(s.Err, "[%s]\n", fmt.Sprintf(format, args...))
}
