package engine

import (
	"context"
	"sync"
	"time"
)

// A message goes from the scheduler to a request's caller. It is one of the types below.
type message interface{ isMessage() }

type (
	progressed int // tokens of the prompt
	promptRead struct {
		cached int
		took   time.Duration
	}
	// A question has the job wait for an answer. Either field may be nil.
	question  struct{ promptLogits, logits []float32 }
	generated struct {
		Token
		at time.Time
	}
	ended struct {
		finish Finish
		err    error
	}
)

func (progressed) isMessage() {}
func (promptRead) isMessage() {}
func (question) isMessage()   {}
func (generated) isMessage()  {}
func (ended) isMessage()      {}

type answer struct {
	token *Token // if the question had logits
	at    time.Time
}

// A signal wakes one goroutine, and never blocks another.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) send() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// A mailbox is a queue that never blocks its sender. It holds a message or two for each token at most.
type mailbox struct {
	mu       sync.Mutex
	messages []message
	filled   signal
}

func (b *mailbox) put(m message) {
	b.mu.Lock()
	b.messages = append(b.messages, m)
	b.mu.Unlock()
	b.filled.send()
}

// take waits for the next message. It fails at once if the request has ended, and if the sender has, once
// no message is left.
func (b *mailbox) take(request, sender context.Context) (message, error) {
	for request.Err() == nil {
		gone := context.Cause(sender)
		if m := b.pop(); m != nil {
			return m, nil
		} else if gone != nil {
			return nil, gone
		}
		select {
		case <-b.filled:
		case <-request.Done():
		case <-sender.Done():
		}
	}
	return nil, request.Err()
}

func (b *mailbox) pop() (m message) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.messages) > 0 {
		m, b.messages[0], b.messages = b.messages[0], nil, b.messages[1:]
	}
	return m
}
