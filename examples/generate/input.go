package main

import (
	"bufio"
	"cmp"
	"context"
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

// typedLines yields the lines of standard input, until that ends or ctx does.
func (s *session) typedLines(ctx context.Context) iter.Seq2[string, error] {
	if s.terminal == nil {
		return s.lines(ctx, "standard input", pipedLines(s.In))
	}
	return s.lines(ctx, "standard input", func() (string, error) {
		line, err := s.terminal.ReadLine("> ")
		if errors.Is(err, tty.ErrInterrupted) {
			err = io.EOF
		}
		return line, err
	})
}

func (s *session) lines(ctx context.Context, source string, read func() (string, error)) iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		for n, warned := 1, false; ctx.Err() == nil; n++ {
			line, err := await(ctx, read)
			if !warned && !utf8.ValidString(line) {
				s.Complain(errors.Errorf("%s: line %d is not UTF-8, so the model will misread it: save it as UTF-8", source, n))
				warned = true
			}
			if errors.Is(err, io.EOF) || !yield(withoutBOM(line), errors.Wrap(err, source)) {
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

// readPrompt reads -prompt-file or else, for a model that is to continue a text and was given none, piped
// input. If there is no input, as under a scheduler, the default prompt stays.
func (s *session) readPrompt(ctx context.Context) error {
	in, source := s.In, "standard input"
	if s.Given("prompt-file") {
		file, err := os.Open(s.promptFile)
		if err != nil {
			return errors.Wrap(err, "-prompt-file")
		}
		defer file.Close()
		in, source = file, "-prompt-file"
	} else if s.chat || !s.Given("model") || s.prompted || s.Given("ids") || cli.IsTerminal(s.In) {
		return nil
	}
	var text strings.Builder
	for line, err := range s.lines(ctx, source, pipedLines(in)) {
		if err != nil {
			return err
		}
		if text.WriteString(line + "\n"); text.Len() > maxInputBytes {
			return errors.Errorf("%s: the prompt is over the limit of %s", source, cli.Size(maxInputBytes))
		}
	}
	switch {
	case ctx.Err() != nil:
		return errors.Errorf("interrupted while waiting for a prompt from %s", source)
	case text.Len() > 0:
		s.prompt, s.prompted = strings.TrimSuffix(text.String(), "\n"), true
	case s.Given("prompt-file"):
		return errors.Errorf("-prompt-file %s is empty", s.promptFile)
	}
	return nil
}
