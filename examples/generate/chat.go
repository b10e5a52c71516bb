package main

import (
	"bufio"
	"context"
	"fmt"
	"iter"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm/chat"
)

const (
	chatContext     = 8192
	maxMessageBytes = 16 << 20
)

// converse answers each line of input, until that ends or the user interrupts.
func (s *session) converse(ctx context.Context) error {
	conversation, err := s.startChat()
	if err != nil {
		return err
	}
	if err := s.load(ctx); err != nil {
		return err
	}
	var total turn
	for message, err := range s.messages(ctx) {
		if err != nil {
			return err
		}
		prompt, err := s.ask(conversation, message)
		if err != nil && isTerminal(s.in) {
			s.complain(err) // the conversation is as it was
			continue
		} else if err != nil {
			return err
		}
		t, err := s.reply(ctx, prompt)
		if err != nil {
			return err
		}
		total.add(t)
		if err := conversation.Answer(t.ids); err != nil {
			return err
		}
		if t.stop == stopContext {
			break
		}
	}
	if s.json {
		return nil
	}
	return s.report(&total)
}

// startChat also tries the template, to fail before the weights are read.
func (s *session) startChat() (*chat.Conversation, error) {
	if s.tok == nil {
		return nil, s.noText
	}
	s.setCapacity(chatContext)
	conversation, err := chat.New(s.tok, s.system)
	if err == nil {
		_, err = s.ask(conversation, "")
	}
	return conversation, err
}

func (s *session) ask(conversation *chat.Conversation, message string) (chat.Prompt, error) {
	prompt, err := conversation.Ask(message)
	if err != nil {
		return prompt, err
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
		if s.given["prompt"] && !yield(s.prompt, nil) {
			return
		}
		lines := bufio.NewScanner(s.in)
		lines.Buffer(nil, maxMessageBytes)
		for ctx.Err() == nil {
			more, err := s.awaitLine(ctx, lines)
			if err != nil {
				yield("", errors.Wrapf(err, "reading a message of at most %s", size(maxMessageBytes)))
			}
			if !more || strings.TrimSpace(lines.Text()) != "" && !yield(lines.Text(), nil) {
				return
			}
		}
	}
}

// awaitLine scans a line. A read cannot be cancelled, so an interrupt abandons it.
func (s *session) awaitLine(ctx context.Context, lines *bufio.Scanner) (more bool, err error) {
	if isTerminal(s.in) {
		fmt.Fprint(s.err, "> ")
		defer func() {
			if !more {
				fmt.Fprintln(s.err)
			}
		}()
	}
	scanned := make(chan bool, 1)
	go func() { scanned <- lines.Scan() }()
	select {
	case more = <-scanned:
		return more, lines.Err()
	case <-ctx.Done():
		return false, nil
	}
}
