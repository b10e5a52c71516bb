package tty

import (
	"bufio"
	"bytes"
	"io"
	"slices"
	"strings"
	"unicode/utf8"
)

const (
	maxHistory = 1000
	spaces     = " \t\n"
)

// An editor turns keys into messages.
type editor struct {
	keys    *bufio.Reader
	view    view
	lastKey string
	history []string

	text   []byte
	cursor int
	drafts map[int]string // how history, and after it the new message, has been edited since the last one
	place  int            // in history
}

func (e *editor) read(prompt string) (string, error) {
	e.begin()
	for {
		if e.keys.Buffered() == 0 {
			e.view.draw(prompt, e.text, e.cursor)
		}
		key, err := readKey(e.keys)
		afterReturn := e.lastKey == "\r"
		switch e.lastKey = key; {
		case err != nil:
			return "", err
		case key == "\n" && afterReturn:
		case key == "\r" || key == "\n":
			e.view.leave(prompt, e.text, "\r\n")
			return e.remember(string(e.text)), nil
		case key == ctrlD && len(e.text) == 0:
			e.view.leave(prompt, nil, "")
			return "", io.EOF
		case key == ctrlC:
			if e.view.leave(prompt, e.text, "^C\r\n"); len(e.text) == 0 {
				return "", ErrInterrupted
			}
			e.remember(string(e.text))
			e.begin()
		case key == pasteStart:
			paste, err := readPaste(e.keys)
			if err != nil {
				return "", err
			}
			e.insert(paste)
		default:
			e.edit(key)
		}
	}
}

func (e *editor) begin() {
	e.text, e.cursor, e.drafts, e.place = nil, 0, map[int]string{}, len(e.history)
}

func (e *editor) remember(message string) string {
	if n := len(e.history); strings.TrimSpace(message) != "" && (n == 0 || e.history[n-1] != message) {
		e.history = append(e.history[max(n+1-maxHistory, 0):], message)
	}
	return message
}

func (e *editor) edit(key string) {
	switch action := actions[key]; {
	case action != nil:
		action(e)
	case key == "\t" || key[0] >= ' ':
		e.insert(key)
	}
}

// Each of these returns a place in the text.

func (e *editor) previous() int {
	for at := e.cursor; ; {
		c, size := utf8.DecodeLastRune(e.text[:at])
		if at -= size; at == 0 || columns(c) > 0 {
			return at
		}
	}
}

func (e *editor) next() int {
	_, size := utf8.DecodeRune(e.text[e.cursor:])
	for at := e.cursor + size; ; at += size {
		var c rune
		if c, size = utf8.DecodeRune(e.text[at:]); columns(c) > 0 {
			return at
		}
	}
}

func (e *editor) previousWord() int {
	return bytes.LastIndexAny(bytes.TrimRight(e.text[:e.cursor], spaces), spaces) + 1
}

func (e *editor) nextWord() int {
	return e.find(len(e.text)-len(bytes.TrimLeft(e.text[e.cursor:], spaces)), spaces)
}

func (e *editor) lineStart() int { return bytes.LastIndexByte(e.text[:e.cursor], '\n') + 1 }
func (e *editor) lineEnd() int   { return e.find(e.cursor, "\n") }
func (e *editor) start() int     { return 0 }

func (e *editor) find(from int, chars string) int {
	if i := bytes.IndexAny(e.text[from:], chars); i >= 0 {
		return from + i
	}
	return len(e.text)
}

func move(to func(*editor) int) func(*editor) { return func(e *editor) { e.cursor = to(e) } }

func erase(to func(*editor) int) func(*editor) {
	return func(e *editor) {
		from, to := min(e.cursor, to(e)), max(e.cursor, to(e))
		e.text, e.cursor = slices.Delete(e.text, from, to), from
	}
}

func (e *editor) insert(text string) {
	e.text, e.cursor = slices.Insert(e.text, e.cursor, []byte(text)...), e.cursor+len(text)
}

func (e *editor) newLine() { e.insert("\n") }
func (e *editor) older()   { e.recall(e.place - 1) }
func (e *editor) newer()   { e.recall(e.place + 1) }

func (e *editor) recall(place int) {
	if place < 0 || place > len(e.history) {
		return
	}
	e.drafts[e.place] = string(e.text)
	text, edited := e.drafts[place]
	if !edited {
		text = e.history[place]
	}
	e.text, e.cursor, e.place = []byte(text), len(text), place
}
