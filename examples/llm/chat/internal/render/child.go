package render

import (
	"cmp"
	"encoding/gob"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/ardanlabs/jinja"
	"github.com/pkg/errors"
)

const (
	workerVariable = "SLUICE_TEMPLATE_WORKER"
	greeting       = "template worker ready\n"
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
	}
}

// An engine keeps the last template compiled.
type engine struct {
	source   string
	compiled *jinja.Template
}

func (e *engine) answer(r *Request) response {
	allowed := limitsFor(r)
	lift := allowed.enforce()
	defer lift()
	text, err := e.render(r)
	if err != nil {
		return response{Err: fmt.Sprintf("%.500s", cmp.Or(err.Error(), "it raises an exception"))}
	}
	if len(text) > allowed.textBytes { // which the parent would have to tokenize
		return response{Err: fmt.Sprintf("it writes %d bytes, over the limit of %d", len(text), allowed.textBytes), Runaway: true}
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
