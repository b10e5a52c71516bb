// Package tty reads lines of any length from a terminal.
//
// The system's own line editor drops what is typed or pasted past its limit (4,095 bytes on Linux), and
// says nothing. The editors in golang.org/x/term and peterh/liner lose text too: tabs, and long lines
// in some settings. So this package switches the system's off, and does the same few edits itself.
package tty

import (
	"bufio"
	"io"
	"os"
	"strings"
	"sync"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/width"
)

// A Reader reads what is typed, and shows it. Ctrl-C and Ctrl-Z still send their signals.
type Reader struct {
	keys    *bufio.Reader
	screen  *bufio.Writer
	restore func() error
}

// Open takes over the terminal until [Reader.Close], so that what is typed ahead stays whole too.
func Open(terminal *os.File, screen io.Writer) (*Reader, error) {
	restore, err := passKeys(terminal)
	if err != nil {
		return nil, &os.PathError{Op: "set up", Path: terminal.Name(), Err: err}
	}
	return &Reader{bufio.NewReader(terminal), bufio.NewWriter(screen), sync.OnceValue(restore)}, nil
}

// Close leaves the terminal as it was. Any goroutine may call it, and more than once.
func (r *Reader) Close() error { return r.restore() }

const (
	ctrlD     = 'D' & 0x1f
	ctrlH     = 'H' & 0x1f
	ctrlU     = 'U' & 0x1f
	ctrlW     = 'W' & 0x1f
	escape    = 0x1b
	backspace = 0x7f
)

// ReadLine shows prompt and returns the next line, or [io.EOF] for Ctrl-D on an empty one. Backspace,
// Ctrl-W and Ctrl-U erase a character, a word and the line. Errors in showing it are dropped.
func (r *Reader) ReadLine(prompt string) (string, error) {
	defer r.screen.Flush()
	r.show(prompt)
	var line []byte
	for {
		if r.keys.Buffered() == 0 {
			r.screen.Flush()
		}
		key, err := r.keys.ReadByte()
		switch {
		case err != nil:
			return "", err
		case key == '\n' || key == '\r':
			r.show("\n")
			return string(line), nil
		case key == ctrlD && len(line) == 0:
			return "", io.EOF
		case key == backspace || key == ctrlH:
			_, size := utf8.DecodeLastRune(line)
			line = r.erase(line, len(line)-size)
		case key == ctrlW:
			line = r.erase(line, strings.LastIndexAny(strings.TrimRight(string(line), " \t"), " \t")+1)
		case key == ctrlU:
			line = r.erase(line, 0)
		case key == escape:
			r.skipSequence()
		case key == '\t':
			line = append(line, key)
			r.show(" ") // of a known width, to erase
		case key >= ' ':
			line = append(line, key)
			_ = r.screen.WriteByte(key)
		}
	}
}

func (r *Reader) show(text string) { _, _ = r.screen.WriteString(text) }

// erase keeps the first n bytes of line.
func (r *Reader) erase(line []byte, n int) []byte {
	for _, c := range string(line[n:]) {
		r.show(strings.Repeat("\b \b", columns(c)))
	}
	return line[:n]
}

func columns(c rune) int {
	switch kind := width.LookupRune(c).Kind(); {
	case unicode.In(c, unicode.Mn, unicode.Me, unicode.Cf):
		return 0
	case kind == width.EastAsianWide || kind == width.EastAsianFullwidth:
		return 2
	}
	return 1
}

// skipSequence drops the rest of what an arrow or a function key sends, which arrives all at once.
func (r *Reader) skipSequence() {
	rest, _ := r.keys.Peek(r.keys.Buffered())
	if len(rest) < 2 || rest[0] != '[' && rest[0] != 'O' {
		return
	}
	final := strings.IndexFunc(string(rest[1:]), func(c rune) bool { return c >= '@' })
	_, _ = r.keys.Discard(final + 2)
}
