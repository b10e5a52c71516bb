// Package chat turns a conversation into a prompt with the model's own chat template, and the
// model's reply back into a message. Ordinary text gets the ids that transformers'
// apply_chat_template gives it. Text that spells a control token stays text.
//
// A template runs in a child process of the program's own executable, where it
// can neither hang nor crash the program, which need do nothing for that. Packages
// that initialise before this one do so in the child too; main never runs there.
package chat

import (
	"encoding/json"
	"fmt"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm/chat/internal/render"
	"github.com/sluice/sluice/examples/llm/chat/internal/reply"
)

var (
	// ErrNoTemplate is returned for a model that has no chat template.
	ErrNoTemplate = errors.New("the model has no chat template")
	// ErrRunaway is matched by the error for a template that takes too much time or memory.
	ErrRunaway = render.ErrRunaway
	// ErrInvalid is matched by the error for a request that the template cannot take.
	ErrInvalid = errors.New("invalid chat request")
)

// invalid is an error that matches [ErrInvalid] without saying so.
type invalid struct{ error }

func (e invalid) Unwrap() []error { return []error{ErrInvalid, e.error} }

func invalidf(format string, args ...any) error { return invalid{fmt.Errorf(format, args...)} }

// A Role says who wrote a message.
type Role string

// The roles. A template that does not know Developer gets System in its place.
const (
	System    Role = "system"
	Developer Role = "developer"
	User      Role = "user"
	Assistant Role = "assistant"
	Tool      Role = "tool"
)

// A Message is one turn of a conversation.
type Message struct {
	Role       Role
	Content    string
	Reasoning  string     // the assistant's; most templates drop that of earlier turns
	ToolCalls  []ToolCall // the assistant's
	ToolCallID string     // the call that a tool's message answers; if empty, they are answered in order
	Name       string
}

// A ToolCall has the fields ID and Name, which are strings, and Arguments, a json.RawMessage that holds an object.
type ToolCall = reply.Call

// A Function is a tool that the model may call.
type Function struct {
	Name, Description string
	Parameters        json.RawMessage // a JSON Schema
}

// A Request is a conversation, and all else that its template reads.
type Request struct {
	Messages []Message
	Tools    []Function
	Options  map[string]json.RawMessage // variables of the template, such as enable_thinking
	Now      time.Time                  // for a template that tells the date; zero for the present
}

// CommonPrefix counts the ids that a and b start with. A KV cache that holds a
// can keep that many for b.
func CommonPrefix(a, b []int) int {
	n := 0
	for n < len(a) && n < len(b) && a[n] == b[n] {
		n++
	}
	return n
}
