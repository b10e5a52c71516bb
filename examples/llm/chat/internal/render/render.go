// Package render runs Jinja templates as transformers does, under limits on time and memory.
//
// A template is a program from a stranger. The engine has no limits of its own, and Go can neither
// stop a goroutine nor survive one that exhausts its stack or the memory. So templates run in workers:
// child processes of the same executable, which this package takes over while they initialise, before
// their main. Workers start on demand, serve one request after another, and end with their parent.
package render

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/pkg/errors"
)

// ErrRunaway is matched by the error for a template that went past a limit.
var ErrRunaway = errors.New("it runs away")

// An Exception is an error that the template raised or ran into.
type Exception string

func (e Exception) Error() string { return string(e) }

const maxWorkers = 4

// A Request is a template and the values of its variables.
type Request struct {
	Source    string
	Variables Value // an object
	Now       time.Time
}

type response struct {
	Text, Err string
	Runaway   bool // Err names a limit
}

// Render returns the template's text. Any number of goroutines may call it.
func Render(ctx context.Context, r *Request) (string, error) {
	w, err := workers.acquire(ctx)
	if err != nil {
		return "", err
	}
	defer workers.release(w)
	answer, err := w.call(ctx, r)
	switch {
	case err != nil:
		return "", err
	case answer.Runaway:
		return "", runaway(answer.Err)
	case answer.Err != "":
		return "", Exception(answer.Err)
	}
	return answer.Text, nil
}

func runaway(how string) error { return fmt.Errorf("%w: %s", ErrRunaway, how) }

var workers = pool{busy: make(chan struct{}, maxWorkers)}

// A pool lends out the worker that was used last, so that one goroutine needs only one.
type pool struct {
	busy chan struct{} // a semaphore
	mu   sync.Mutex
	idle []*worker
}

func (p *pool) acquire(ctx context.Context) (*worker, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	select {
	case p.busy <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.idle) == 0 {
		return &worker{}, nil
	}
	w := p.idle[len(p.idle)-1]
	p.idle = p.idle[:len(p.idle)-1]
	return w, nil
}

func (p *pool) release(w *worker) {
	p.mu.Lock()
	p.idle = append(p.idle, w)
	p.mu.Unlock()
	<-p.busy
}
