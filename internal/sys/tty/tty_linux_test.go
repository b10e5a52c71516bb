package tty

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// newTerminal returns the two ends of a pseudo-terminal.
func newTerminal(t *testing.T) (keyboard, terminal *os.File) {
	t.Helper()
	keyboard, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		t.Skip(err)
	}
	t.Cleanup(func() { keyboard.Close() })
	if err := unix.IoctlSetPointerInt(int(keyboard.Fd()), unix.TIOCSPTLCK, 0); err != nil {
		t.Fatal(err)
	}
	name := fmt.Sprint("/dev/pts/", must(unix.IoctlGetUint32(int(keyboard.Fd()), unix.TIOCGPTN)))
	terminal = must(os.OpenFile(name, os.O_RDWR|unix.O_NOCTTY, 0))
	t.Cleanup(func() { terminal.Close() })
	return keyboard, terminal
}

func modeOf(terminal *os.File) unix.Termios {
	return *must(unix.IoctlGetTermios(int(terminal.Fd()), getMode))
}

func TestLongLinesAndPastesArriveWhole(t *testing.T) {
	keyboard, terminal := newTerminal(t)
	before := modeOf(terminal)
	var screen strings.Builder
	r := must(Open(terminal, &screen))
	long := strings.Repeat("é\t🦙\ufffd\xff ", 2000)
	go fmt.Fprint(keyboard, long+"\r"+pasteStart+strings.Repeat(long+"\r\n", 8)+pasteEnd+"\r"+ctrlD)
	for _, want := range []string{long, strings.Repeat(long+"\n", 8)} {
		if got, err := r.ReadLine("> "); got != want || err != nil {
			t.Errorf("%d bytes gave %.40q (%d bytes), %v", len(want), got, len(got), err)
		}
	}
	if _, err := r.ReadLine("> "); !errors.Is(err, io.EOF) {
		t.Errorf("Ctrl-D gave %v", err)
	}
	if err := errors.Join(r.Close(), r.Close()); err != nil || modeOf(terminal) != before || !strings.HasSuffix(screen.String(), pasteOff) {
		t.Errorf("the terminal is not as it was: %v", err)
	}
}

// A prompted screen calls a function when it shows the prompt.
type prompted func()

func (f prompted) Write(p []byte) (int, error) {
	if strings.Contains(string(p), "> \x1b") {
		f()
	}
	return len(p), nil
}

func TestCtrlCIsAKeyOnlyWhileALineIsRead(t *testing.T) {
	keyboard, terminal := newTerminal(t)
	r := must(Open(terminal, prompted(func() { fmt.Fprint(keyboard, ctrlC) })))
	defer r.Close()
	if _, err := r.ReadLine("> "); !errors.Is(err, ErrInterrupted) || modeOf(terminal).Cc[unix.VINTR] != ctrlC[0] {
		t.Errorf("got %v, and the key that interrupts is now %q", err, modeOf(terminal).Cc[unix.VINTR])
	}
}

func TestClosingWhileALineIsReadRestoresTheTerminalForGood(t *testing.T) {
	keyboard, terminal := newTerminal(t)
	before, shown := modeOf(terminal), make(chan struct{}, 1)
	r := must(Open(terminal, prompted(func() { shown <- struct{}{} })))
	go func() {
		<-shown
		r.Close()
		fmt.Fprint(keyboard, "a\n")
	}()
	if must(r.ReadLine("> ")); modeOf(terminal) != before {
		t.Error("the terminal is not as it was")
	}
}
