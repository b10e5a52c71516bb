package tty

import (
	"bufio"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
)

const (
	upKey    = escape + "[A"
	downKey  = escape + "[B"
	leftKey  = escape + "[D"
	rightKey = escape + "[C"
)

func TestKeysEditMessages(t *testing.T) {
	for keys, want := range map[string][]string{
		"ac" + leftKey + "b\x05d\x01e\r":                                                           {"eabcd"},
		"\x7fcaf🦙\x7fe\u0301語" + leftKey + leftKey + "\x04\r":                                      {"caf語"},
		"e\u0301b\x01" + rightKey + "a\x1bOP\x1b[15~\x1c\x1bc\r":                                   {"e\u0301acb"},
		"one two \x17three\x1bb\x1bb\x1bf,\x0b\r":                                                  {"one,"},
		"no\x15yes\r\n\nb\n":                                                                       {"yes", "", "b"},
		"a\x1b\rb\x01c\r":                                                                          {"a\ncb"},
		"<" + pasteStart + "a~\r\n\tb\r\x03\x04\x1b[A\xff\n" + pasteEnd + ">\r":                    {"<a~\n\tb\n\x03\x04\x1b[A\xff\n>"},
		"a\rb\rb\r \r" + upKey + upKey + upKey + "!\r":                                             {"a", "b", "b", " ", "a!"},
		"a\rdraft" + upKey + "x" + downKey + downKey + "\r" + upKey + upKey + "\r":                 {"a", "draft", "a"},
		"dropped" + ctrlC + "kept\r" + upKey + upKey + "\r" + ctrlC + "after\r" + ctrlD + "late\r": {"kept", "dropped", "^C", "after"},
	} {
		for _, in := range []io.Reader{strings.NewReader(keys), iotest.OneByteReader(strings.NewReader(keys))} {
			e := editor{keys: bufio.NewReader(in), view: view{write: func(string) {}, size: func() (int, int) { return 4, 2 }}}
			var got []string
			for line, err := e.read("> "); !errors.Is(err, io.EOF); line, err = e.read("> ") {
				if errors.Is(err, ErrInterrupted) {
					line = "^C"
				}
				got = append(got, line)
			}
			if !slices.Equal(got, want) {
				t.Errorf("%q gave %q, want %q", keys, got, want)
			}
		}
	}
}

func TestADrawingReplacesTheLastAndFitsTheScreen(t *testing.T) {
	var got string
	v := view{write: func(s string) { got = s }, size: func() (int, int) { return 6, 3 }}
	for _, c := range []struct{ before, after, want string }{
		{"e\u0301語語", "\x1b", "\r\x1b[J> e\u0301語\r\n語\ufffd\x1b[3G"},
		{"a", "\nb\nc\nd", "\x1b[1A\r\x1b[J> a\r\nb\r\nc\x1b[2A\x1b[4G"},
		{strings.Repeat("x\n", 1000), "y", "\r\x1b[Jx\r\nx\r\ny\x1b[1G"},
	} {
		if v.draw("> ", []byte(c.before+c.after), len(c.before)); got != c.want {
			t.Errorf("drew %q, want %q", got, c.want)
		}
	}
}
