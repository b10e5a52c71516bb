package render

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/gob"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"

	"github.com/pkg/errors"
)

var environment = []string{
	workerVariable + "=1",
	"GOTRACEBACK=none",
	"GOMAXPROCS=4",       // the template and the collector can tie up two, and the watcher needs one
	"MALLOC_ARENA_MAX=1", // or each thread of a program with cgo takes 64 MiB of the address space allowed
}

// A worker is the parent's end of a child process. It starts one when it has none.
type worker struct {
	cmd       *exec.Cmd
	requests  *gob.Encoder
	responses *gob.Decoder
	stderr    bytes.Buffer
	limits    limits // of the request in hand
}

func (w *worker) call(ctx context.Context, r *Request) (answer response, err error) {
	w.limits = limitsFor(r)
	if r.Variables.Size() > maxTextBytes {
		defer w.stop() // or the room that it took would be held against the next, smaller request
	}
	if w.cmd != nil && w.within(ctx, func() error { return w.requests.Encode(r) }) == nil {
		return w.receive(ctx)
	}
	// There is no process, or something killed it while it was idle.
	if err := w.start(ctx); err != nil {
		return answer, errors.Wrap(err, "starting a process to run it in")
	}
	if err := w.within(ctx, func() error { return w.requests.Encode(r) }); err != nil {
		return answer, err
	}
	return w.receive(ctx)
}

func (w *worker) receive(ctx context.Context) (answer response, err error) {
	err = w.within(ctx, func() error { return w.responses.Decode(&answer) })
	return answer, err
}

func (w *worker) start(ctx context.Context) error {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.Command(program)
	if runtime.GOOS == "linux" {
		cmd.Path = "/proc/self/exe" // still this program after an upgrade has replaced its file
	}
	w.stderr.Reset()
	cmd.Env, cmd.Stderr = append(os.Environ(), environment...), &w.stderr
	stdin, errIn := cmd.StdinPipe()
	stdout, errOut := cmd.StdoutPipe()
	if err := cmp.Or(errIn, errOut); err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	output := bufio.NewReader(stdout)
	w.cmd, w.requests, w.responses = cmd, gob.NewEncoder(stdin), gob.NewDecoder(output)
	return w.within(ctx, func() error {
		for { // other packages may print as they initialise
			if line, err := output.ReadString('\n'); err != nil || strings.HasSuffix(line, greeting) {
				return err
			}
		}
	})
}

// within talks to the process. If that fails, takes too long or is cancelled, the process is ended.
func (w *worker) within(ctx context.Context, talk func() error) error {
	limited, cancel := context.WithTimeout(ctx, 2*w.limits.time) // for one that is too stuck to keep its own limit
	defer cancel()
	cmd := w.cmd
	spare := context.AfterFunc(limited, func() { _ = cmd.Process.Kill() })
	err := talk()
	if spare() && err == nil {
		return nil
	}
	w.stop()
	switch last := w.stderr.String(); {
	case ctx.Err() != nil:
		return ctx.Err()
	case cmd.ProcessState.ExitCode() == exitTime || limited.Err() != nil:
		return runaway(fmt.Sprint("it takes over ", w.limits.time))
	case cmd.ProcessState.ExitCode() == exitMemory || strings.Contains(last, "out of memory") || strings.Contains(last, "cannot allocate"):
		return runaway(fmt.Sprintf("it needs over %d MiB of memory", w.limits.memoryBytes>>20))
	case strings.Contains(last, "stack overflow"):
		return runaway("it recurses too deeply")
	default:
		return errors.Errorf("its process ended (%v, %v) %.200q", cmd.ProcessState, err, last)
	}
}

// stop ends the process, if there is one.
func (w *worker) stop() {
	if w.cmd != nil {
		_ = w.cmd.Process.Kill()
		_ = w.cmd.Wait() // its state says how it ended
		w.cmd = nil
	}
}
