package render

import (
	"cmp"
	"encoding/gob"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"runtime/metrics"
	"syscall"
	"time"

	"github.com/ardanlabs/jinja"
	"github.com/pkg/errors"
)

const (
	workerVariable = "SLUICE_TEMPLATE_WORKER"
	greeting       = "template worker ready\n"
)

// Exit codes of a worker that went past a limit.
const (
	exitTime = 64 + iota
	exitMemory
)

func init() {
	if os.Getenv(workerVariable) != "" {
		serve()
		os.Exit(0)
	}
}

// serve answers requests until the parent is gone.
func serve() {
	signal.Ignore(os.Interrupt, syscall.SIGTERM) // sent to the whole group, but for the parent to act on
	debug.SetMaxStack(maxStackBytes)
	debug.SetMemoryLimit(maxMemoryBytes / 2) // so that garbage is not held against a template
	fmt.Print(greeting)
	requests, responses := gob.NewDecoder(os.Stdin), gob.NewEncoder(os.Stdout)
	var e engine
	for {
		var r Request
		if requests.Decode(&r) != nil || responses.Encode(e.answer(&r)) != nil {
			return
		}
		if r.Variables.Size() > maxTextBytes {
			debug.FreeOSMemory() // or it would be held against the next, smaller request
		}
	}
}

// watch ends the process if it goes past a limit before done is closed.
func watch(memoryBytes int, done <-chan struct{}) {
	const period = 2 * time.Millisecond
	memory := []metrics.Sample{{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"}}
	ticks, deadline := time.Tick(period), time.After(maxTime)
	for {
		select {
		case <-done:
			return
		case <-deadline:
			os.Exit(exitTime)
		case <-ticks:
			if metrics.Read(memory); memory[0].Value.Uint64()-memory[1].Value.Uint64() > uint64(memoryBytes) {
				os.Exit(exitMemory)
			}
		}
	}
}

// An engine keeps the last template compiled.
type engine struct {
	source   string
	compiled *jinja.Template
}

func (e *engine) answer(r *Request) response {
	done := make(chan struct{})
	defer close(done)
	size := r.Variables.Size()
	go watch(maxMemoryBytes+16*size, done)
	text, err := e.render(r)
	if err != nil {
		return response{Err: fmt.Sprintf("%.500s", cmp.Or(err.Error(), "it raises an exception"))}
	}
	if limit := maxTextBytes + 8*size; len(text) > limit { // which the parent would have to tokenize
		return response{Err: fmt.Sprintf("it writes %d bytes, over the limit of %d", len(text), limit), Runaway: true}
	}
	return response{Text: text}
}

func (e *engine) render(r *Request) (_ string, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = errors.Errorf("%v", cause)
		}
	}()
	if e.compiled == nil || e.source != r.Source {
		source, err := translate(r.Source)
		if err != nil {
			return "", err
		}
		compiled, err := jinja.Compile(source)
		if err != nil {
			return "", err
		}
		e.source, e.compiled = r.Source, compiled
	}
	return e.compiled.RenderValues(globals(r))
}
