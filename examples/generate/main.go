// Generate writes text with a Mixture-of-Experts model whose experts need not
// fit in memory. With no arguments it runs a small embedded model that writes
// Go, with a quarter of its experts resident.
//
//	generate -model Qwen3-30B-A3B-Q4_K_M.gguf -expert-memory 25% -chat
//
// Run it with -h for its flags.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/pkg/errors"
)

// A console is the program's standard input, output and error.
type console struct {
	in       io.Reader
	out, err io.Writer
}

func main() {
	signal.Ignore(syscall.SIGPIPE) // a closed pipe is then an error, and we tidy up
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second Ctrl-C kills
	con := console{os.Stdin, os.Stdout, os.Stderr}
	if err := run(ctx, os.Args[1:], con); err != nil {
		con.complain(err)
		os.Exit(1)
	}
}

// complain prints err on one line.
func (c console) complain(err error) {
	fmt.Fprintln(c.err, "generate:", strings.NewReplacer("\r", "", "\n", " ").Replace(err.Error()))
}

func run(ctx context.Context, args []string, con console) (err error) {
	opts, err := parseOptions(args, con.out)
	if errors.Is(err, flag.ErrHelp) {
		return nil
	} else if err != nil {
		return err
	}
	s := newSession(opts, con)
	defer s.close(&err)
	if err := s.openTerminal(ctx); err != nil {
		return err
	}
	if err := s.openModel(); err != nil {
		return err
	}
	switch {
	case opts.info:
		return s.describe()
	case opts.chat:
		return s.converse(ctx)
	default:
		return s.complete(ctx)
	}
}
