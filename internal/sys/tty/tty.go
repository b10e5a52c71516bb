// Package tty is a line editor for messages of any length.
//
// The system's own line editor drops what is typed or pasted past its limit (4,095 bytes on Linux), and
// says nothing. The editors in golang.org/x/term and peterh/liner lose text too: tabs, and long lines
// in some settings. So this package switches the system's off, and edits by itself.
package tty

import (
	"bufio"
	"cmp"
	"io"
	"os"
	"sync"

	"github.com/pkg/errors"
	"golang.org/x/term"
)

// ErrInterrupted is returned for Ctrl-C on an empty line.
var ErrInterrupted = errors.New("interrupted")

// These ask the terminal to put brackets around a paste, and to stop.
const pasteOn, pasteOff = "\x1b[?2004h", "\x1b[?2004l"

// A Reader reads what is typed, and shows it. Ctrl-C sends its signal only while no line is being read.
type Reader struct {
	editor
	terminal *os.File

	mu      sync.Mutex
	screen  io.Writer
	mode    *mode // nil once closed
	reading bool
	unwatch func()
}

// Open takes over the terminal until [Reader.Close], so that what is typed ahead stays whole too.
func Open(terminal *os.File, screen io.Writer) (*Reader, error) {
	r := &Reader{terminal: terminal, screen: screen}
	r.editor = editor{keys: bufio.NewReader(terminal), view: view{write: r.write, size: r.size}}
	var err error
	if r.mode, err = readMode(terminal, screen); err == nil {
		err = r.mode.passKeys(false)
	}
	if err != nil {
		return nil, &os.PathError{Op: "set up", Path: terminal.Name(), Err: err}
	}
	r.write(pasteOn)
	r.unwatch = sync.OnceFunc(onResume(func() { // after Ctrl-Z, the shell has set a mode of its own
		r.setMode(func() {})
		r.write(pasteOn)
	}))
	return r, nil
}

// Close leaves the terminal as it was. Any goroutine may call it, more than once, and while a line is being read.
func (r *Reader) Close() error {
	r.unwatch()
	r.mu.Lock()
	defer r.mu.Unlock()
	mode := r.mode
	if r.mode = nil; mode == nil {
		return nil
	}
	_, _ = io.WriteString(r.screen, pasteOff)
	return mode.restore()
}

// ReadLine shows prompt at the start of a row, and returns the next message. A paste is part of one
// message, however many lines it has. On an empty line, Ctrl-D gives [io.EOF] and Ctrl-C [ErrInterrupted].
// Errors in showing the line are dropped.
func (r *Reader) ReadLine(prompt string) (string, error) {
	r.setMode(func() { r.reading = true })
	defer r.setMode(func() { r.reading = false })
	return r.read(prompt)
}

func (r *Reader) setMode(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if change(); r.mode != nil {
		_ = r.mode.passKeys(r.reading) // it worked once, so the terminal is gone, which reading will tell
	}
}

func (r *Reader) write(text string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.mode != nil {
		_, _ = io.WriteString(r.screen, text)
	}
}

func (r *Reader) size() (columns, rows int) {
	f, ok := r.screen.(*os.File)
	if !ok {
		f = r.terminal
	}
	columns, rows, _ = term.GetSize(int(f.Fd()))
	return cmp.Or(columns, 80), cmp.Or(rows, 24)
}
