package chat

import (
	"context"
	"slices"

	"github.com/pkg/errors"
)

// A Conversation holds the turns so far. It serves one goroutine.
type Conversation struct {
	template       *Template
	history, asked []Message
	prompt         Prompt
}

// Start starts a conversation, with a system message unless that is empty.
func (t *Template) Start(system string) (*Conversation, error) {
	c := &Conversation{template: t}
	if system != "" {
		c.history = []Message{{Role: System, Content: system}}
	}
	return c, nil
}

// Ask returns the prompt for the conversation so far and the user's text.
func (c *Conversation) Ask(ctx context.Context, text string) (_ Prompt, err error) {
	c.asked = append(slices.Clip(c.history), Message{Role: User, Content: text})
	if c.prompt, err = c.template.Prompt(ctx, Request{Messages: c.asked}); err != nil {
		c.asked = nil
	}
	return c.prompt, err
}

// Answer records the ids that the model generated for the last prompt.
func (c *Conversation) Answer(ids []int) error {
	if c.asked == nil {
		return errors.New("there is no question to answer")
	}
	c.asked = append(c.asked, c.template.Parse(c.prompt, ids))
	c.history, c.asked = c.asked, nil
	return nil
}
