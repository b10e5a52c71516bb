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

func TestLinesArriveWholeAndAsEdited(t *testing.T) {
	keyboard, terminal := newTerminal(t)
	before := *must(unix.IoctlGetTermios(int(terminal.Fd()), getMode))
	r := must(Open(terminal, io.Discard))
	long := strings.Repeat("é\t🦙\ufffd\xff ", 2000)
	lines := [][2]string{
		{"a\x1b[Db\x1b[1;5C\x1bOP\x04c", "abc"}, {long, long}, {"", ""}, {"\x7fcaf🦙\x7fé", "café"},
		{"one two \x17three", "one three"}, {"no\x15yes", "yes"}, {long + "x\b", long},
	}
	go func() {
		for _, line := range lines {
			fmt.Fprint(keyboard, line[0]+"\r")
		}
		fmt.Fprint(keyboard, "\x04")
	}()
	for _, line := range lines {
		if got, err := r.ReadLine("> "); got != line[1] || err != nil {
			t.Errorf("%.40q gave %.40q (%d bytes), %v", line[0], got, len(got), err)
		}
	}
	if _, err := r.ReadLine("> "); !errors.Is(err, io.EOF) {
		t.Errorf("Ctrl-D gave %v", err)
	}
	if err := errors.Join(r.Close(), r.Close()); err != nil || *must(unix.IoctlGetTermios(int(terminal.Fd()), getMode)) != before {
		t.Errorf("the terminal is not as it was: %v", err)
	}
}

func TestErasingClearsTheColumnsThatACharacterTook(t *testing.T) {
	keyboard, terminal := newTerminal(t)
	var screen strings.Builder
	r := must(Open(terminal, &screen))
	defer r.Close()
	fmt.Fprint(keyboard, "e\u0301語\x15\r")
	must(r.ReadLine("> "))
	if want := "> e\u0301語" + strings.Repeat("\b \b", 3) + "\n"; screen.String() != want {
		t.Errorf("showed %q, want %q", &screen, want)
	}
}
