package main

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"iter"
	"os"
	"strings"
	"unicode/utf8"

	"github.com/pkg/errors"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/sluice/sluice/examples/internal/cli"
	"github.com/sluice/sluice/internal/sys/tty"
)

const maxInputBytes = 16 << 20 // of a prompt, or of a message

// withoutBOM drops the byte order mark that comes along with a file's text.
func withoutBOM(text string) string { return strings.TrimPrefix(text, "\ufeff") }

// openTerminal prepares to read a chat's messages, if they are typed.
func (s *session) openTerminal(ctx context.Context) (err error) {
	if !s.chat || s.info || !cli.IsTerminal(s.In) {
		return nil
	}
	keys, screen := s.In.(*os.File), s.Err
	if !cli.IsTerminal(screen) {
		screen = keys
	}
	if s.terminal, err = tty.Open(keys, screen); err == nil {
		s.own(s.terminal.Close)
		context.AfterFunc(ctx, func() { s.terminal.Close() }) // before a second Ctrl-C kills
	}
	return err
}

// lines yields the lines of standard input, until that ends or ctx does.
func (s *session) lines(ctx context.Context) iter.Seq2[string, error] {
	read := pipedLines(s.In)
	if s.terminal != nil {
		read = func() (string, error) { return s.terminal.ReadLine("> ") }
	}
	return func(yield func(string, error) bool) {
		for ctx.Err() == nil {
			line, err := await(ctx, read)
			if errors.Is(err, io.EOF) {
				if s.terminal != nil {
					fmt.Fprintln(s.Err)
				}
				return
			}
			if !yield(withoutBOM(line), errors.Wrap(err, "standard input")) {
				return
			}
		}
	}
}

// await calls read. That cannot be cancelled, so the end of ctx abandons it, and ends the input.
func await(ctx context.Context, read func() (string, error)) (string, error) {
	var line string
	done := make(chan error, 1)
	go func() {
		var err error
		line, err = read()
		done <- err
	}()
	select {
	case err := <-done:
		return line, err
	case <-ctx.Done():
		return "", io.EOF
	}
}

// pipedLines returns a function that reads the next line of a pipe or a file.
func pipedLines(in io.Reader) func() (string, error) {
	var lines *bufio.Scanner
	return func() (string, error) {
		if lines == nil {
			lines = bufio.NewScanner(decodeText(in))
			lines.Buffer(nil, maxInputBytes)
		}
		if lines.Scan() {
			return lines.Text(), nil
		} else if errors.Is(lines.Err(), bufio.ErrTooLong) {
			return "", errors.Errorf("a line is over the limit of %s", cli.Size(maxInputBytes))
		}
		return "", cmp.Or(lines.Err(), io.EOF)
	}
}

func decodeText(in io.Reader) io.Reader {
	text := bufio.NewReader(in)
	if first, _ := text.Peek(1); len(first) == 1 && first[0] < utf8.RuneSelf {
		return text // the decoder waits for three bytes, which a short message lacks
	}
	return transform.NewReader(text, unicode.BOMOverride(transform.Nop))
}

// readPrompt makes piped input the prompt of a model that was given none, less its last line ending.
// If there is no input, as under a scheduler, the default prompt stays.
func (s *session) readPrompt(ctx context.Context) error {
	if !s.Given("model") || s.Given("prompt") || s.Given("ids") || cli.IsTerminal(s.In) {
		return nil
	}
	var text strings.Builder
	for line, err := range s.lines(ctx) {
		if err != nil {
			return err
		}
		if text.WriteString(line + "\n"); text.Len() > maxInputBytes {
			return errors.Errorf("the piped prompt is over the limit of %s", cli.Size(maxInputBytes))
		}
	}
	if ctx.Err() != nil {
		return errors.New("interrupted while waiting for a prompt on standard input")
	}
	if text.Len() > 0 {
		s.prompt, s.piped = strings.TrimSuffix(text.String(), "\n"), true
	}
	return nil
}
