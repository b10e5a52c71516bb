package main

import (
	"context"
	"iter"
	"strings"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm/chat"
)

const chatContext = 8192

// converse answers each line of input, until that ends or the user interrupts.
func (s *session) converse(ctx context.Context) error {
	conversation, err := s.startChat(ctx)
	if ctx.Err() != nil {
		return errors.New("interrupted while trying the chat template")
	} else if err != nil {
		return err
	}
	if err := s.load(ctx); err != nil {
		return err
	}
	var total turn
	answered := 0
	for message, err := range s.messages(ctx) {
		if err != nil {
			return err
		}
		prompt, err := s.ask(ctx, conversation, message)
		if err != nil && s.terminal == nil {
			return errors.Wrapf(err, "message %d is unanswered", answered+1)
		} else if err != nil {
			s.Complain(err) // the conversation is as it was
			continue
		}
		t, err := s.reply(ctx, prompt)
		if err != nil {
			return err
		}
		answered++
		total.add(t)
		if err := conversation.Answer(t.ids); err != nil {
			return err
		}
		if t.stop == stopContext && s.terminal != nil {
			break
		}
	}
	if s.json {
		return nil
	}
	return s.report(&total)
}

// startChat also tries the template, to fail before the weights are read.
func (s *session) startChat(ctx context.Context) (*chat.Conversation, error) {
	if s.tok == nil {
		return nil, s.noText
	}
	s.setCapacity(chatContext)
	template, err := chat.Load(ctx, s.tok)
	if err != nil {
		return nil, err
	}
	s.ends = template.Ends()
	conversation, err := template.Start(s.system)
	if err == nil {
		_, err = s.ask(ctx, conversation, "?")
	}
	return conversation, err
}

func (s *session) ask(ctx context.Context, conversation *chat.Conversation, message string) (chat.Prompt, error) {
	prompt, err := conversation.Ask(ctx, message)
	if ctx.Err() != nil {
		return prompt, errors.New("interrupted")
	} else if err != nil {
		return prompt, err
	}
	if len(prompt.IDs) == s.capacity {
		return prompt, errors.Errorf("the conversation has %d tokens, which leaves the context no room for a reply", s.capacity)
	}
	return prompt, s.admit("the conversation", prompt.IDs)
}

// reply streams the model's answer or, with -json, prints it on a line.
func (s *session) reply(ctx context.Context, prompt chat.Prompt) (*turn, error) {
	t := &turn{prompt: prompt.IDs}
	w := s.newWriter(t, nil)
	logits, err := s.catchUp(ctx, t, prompt.Stable)
	if err == nil {
		err = s.generate(ctx, t, logits, w)
	}
	if err := t.finish(ctx, w, err); err != nil || !s.json {
		return t, err
	}
	return t, s.printJSON(t)
}

// catchUp makes the sequence equal to the turn's prompt, keeping what the two
// have in common. Templates rewrite past replies, and recurrent state can go back
// only to a snapshot, so it takes one after the stable tokens.
func (s *session) catchUp(ctx context.Context, t *turn, stable int) (logits []float32, err error) {
	last := len(t.prompt) - 1 // always read, for its logits
	if t.reused, err = s.seq.Rewind(chat.CommonPrefix(s.seq.IDs(), t.prompt[:last])); err != nil {
		return nil, err
	}
	stable = max(min(stable, last), t.reused)
	if stable > t.reused {
		if _, err := s.prefill(ctx, t, t.prompt[t.reused:stable]); err != nil {
			return nil, err
		}
	}
	if err := s.seq.Snapshot(); err != nil {
		return nil, err
	}
	return s.prefill(ctx, t, t.prompt[stable:])
}

// messages yields -prompt, if given, and then each line of input that is not blank.
func (s *session) messages(ctx context.Context) iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		if s.Given("prompt") && !yield(s.prompt, nil) {
			return
		}
		reading := ctx
		if s.terminal == nil { // a message that is already in the pipe must be seen to go unanswered
			var stop context.CancelFunc
			reading, stop = context.WithCancel(context.WithoutCancel(ctx))
			defer stop()
			defer context.AfterFunc(ctx, func() { time.AfterFunc(100*time.Millisecond, stop) })()
		}
		for line, err := range s.lines(reading) {
			if (err != nil || strings.TrimSpace(line) != "") && !yield(line, err) {
				return
			}
		}
	}
}
