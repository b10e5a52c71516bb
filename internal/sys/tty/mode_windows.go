package tty

import (
	"os"

	"golang.org/x/sys/windows"
)

// passKeys makes the console pass on each key at once, and show none.
func passKeys(terminal *os.File) (restore func() error, err error) {
	console := windows.Handle(terminal.Fd())
	var old uint32
	if err := windows.GetConsoleMode(console, &old); err != nil {
		return nil, err
	}
	restore = func() error { return windows.SetConsoleMode(console, old) }
	return restore, windows.SetConsoleMode(console, old&^(windows.ENABLE_LINE_INPUT|windows.ENABLE_ECHO_INPUT))
}
