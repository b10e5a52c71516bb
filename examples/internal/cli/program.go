// Package cli is what the commands that run a language model share: the flags that choose the model, the
// device and the memory, and how a command shows progress, is interrupted and exits.
package cli

import (
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"strings"
	"sync/atomic"
	"syscall"

	"github.com/pkg/errors"
	"golang.org/x/term"
)

// A Console is a program's standard input, output and error.
type Console struct {
	Program string // the name that its complaints start with
	In      io.Reader
	Out     io.Writer
	Err     io.Writer

	NoProgress bool // show no bars, even on a terminal

	interrupt *atomic.Pointer[context.CancelFunc] // what the next Ctrl-C ends, if not the program
}

// Main calls run with the command line. Ctrl-C or SIGTERM ends the context, and a second one kills. An
// error other than [flag.ErrHelp] is one line on standard error, and exit status 1.
func Main(program string, run func(ctx context.Context, args []string, con Console) error) {
	signal.Ignore(syscall.SIGPIPE) // a closed pipe is then an error, and we tidy up
	con := Console{Program: program, In: os.Stdin, Out: os.Stdout, Err: os.Stderr, interrupt: new(atomic.Pointer[context.CancelFunc])}
	if err := run(con.untilSignal(), os.Args[1:], con); err != nil && !errors.Is(err, flag.ErrHelp) {
		con.Complain(err)
		os.Exit(1)
	}
}

func (c Console) untilSignal() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	go func() {
		defer cancel()
		defer signal.Stop(signals)
		for <-signals == os.Interrupt {
			part := c.interrupt.Swap(nil)
			if part == nil {
				return
			}
			(*part)()
		}
	}()
	return ctx
}

// Interruptible returns a context that, until done is called, the next Ctrl-C ends in place of ctx.
func (c Console) Interruptible(ctx context.Context) (_ context.Context, done func()) {
	ctx, cancel := context.WithCancel(ctx)
	if c.interrupt == nil { // there are no signals but in Main
		return ctx, cancel
	}
	c.interrupt.Store(&cancel)
	return ctx, func() {
		c.interrupt.Store(nil)
		cancel()
	}
}

// Complain prints err on one line.
func (c Console) Complain(err error) {
	fmt.Fprintf(c.Err, "%s: %s\n", c.Program, strings.NewReplacer("\r", "", "\n", " ").Replace(err.Error()))
}

// IsTerminal reports whether a stream of the console is a terminal.
func IsTerminal[T any](stream T) bool {
	file, ok := any(stream).(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// version names the module's version, or else its commit, and what it was built with.
func version() string {
	module := "(devel)"
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		module = info.Main.Version
	}
	return fmt.Sprintf("Sluice %s, %s %s/%s", module, runtime.Version(), runtime.GOOS, runtime.GOARCH)
}
