package main

import (
	"context"
	"slices"
	"sort"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm/chat"
	"github.com/sluice/sluice/examples/llm/engine"
)

// A conversation is the turns of a chat that the model still sees.
type conversation struct {
	*session
	history  []chat.Message // the user's and the assistant's, in turn
	answered int
	total    turn
}

// ask returns the prompt for a message, and how many of the oldest turns it leaves out to make room for a
// reply. What is left is then read anew, so it frees twice that room, which lasts for some turns.
func (c *conversation) ask(ctx context.Context, message string) (prompt engine.Prompt, dropped int, err error) {
	capacity := c.loading.Context
	room := max(capacity/4, 1)
	if c.tokens != noLimit {
		room = min(room, max(c.tokens, 1))
	}
	prompt, err = c.render(ctx, 0, message)
	if turns := len(c.history) / 2; err == nil && turns > 0 && len(prompt.IDs) > capacity-room {
		dropped = sort.Search(turns, func(n int) bool {
			shorter, err := c.render(ctx, n, message)
			return err == nil && len(shorter.IDs) <= capacity-2*room
		})
		prompt, err = c.render(ctx, dropped, message)
	}
	switch {
	case err != nil:
	case len(prompt.IDs) == capacity:
		err = errors.Errorf("the conversation has %d tokens, which leaves the context no room for a reply", capacity)
	default:
		err = c.admit("the conversation", prompt.IDs)
	}
	return prompt, dropped, err
}

func (c *conversation) render(ctx context.Context, dropped int, message string) (engine.Prompt, error) {
	var system []chat.Message
	if c.system != "" {
		system = append(system, chat.Message{Role: chat.System, Content: c.system})
	}
	messages := slices.Concat(system, c.history[2*dropped:], []chat.Message{{Role: chat.User, Content: message}})
	return c.files.Render(ctx, chat.Request{Messages: messages, Options: c.chatOptions})
}

// remember adds a turn, unless it was interrupted before its reply began.
func (c *conversation) remember(dropped int, message string, t *turn) {
	c.history = slices.Delete(c.history, 0, 2*dropped)
	if t.stop != interrupted || len(t.ids) > 0 {
		c.history = append(c.history, chat.Message{Role: chat.User, Content: message},
			chat.Message{Role: chat.Assistant, Content: t.text.String(), Reasoning: t.reasoning.String()})
	}
}
