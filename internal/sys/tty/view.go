package tty

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/width"
)

// A view shows the message that is being edited: as much of it, around the cursor, as fits the screen.
type view struct {
	write func(string)
	size  func() (columns, rows int)
	row   int // of the cursor, below the first that is shown
}

// clear returns what erases the last drawing.
func (v *view) clear() string {
	defer func() { v.row = 0 }()
	return up(v.row) + "\r\x1b[J"
}

func up(rows int) string {
	if rows == 0 {
		return ""
	}
	return fmt.Sprintf("\x1b[%dA", rows)
}

// draw takes time in proportion to the screen, not to the text.
func (v *view) draw(prompt string, text []byte, cursor int) {
	columns, height := v.size()
	reach := columns * height * utf8.UTFMax
	from, to := max(cursor-reach, 0), min(cursor+reach, len(text))
	if from > 0 {
		prompt = ""
	}
	rows, row, column := wrap(prompt+string(text[from:to]), len(prompt)+cursor-from, columns)
	first := max(min(row-height/2, len(rows)-height), 0)
	rows, row = rows[first:min(first+height, len(rows))], row-first
	drawing := v.clear() + strings.Join(rows, "\r\n") + up(len(rows)-1-row) + fmt.Sprintf("\x1b[%dG", column+1)
	v.row = row
	v.write(drawing)
}

// leave shows the whole message for good, followed by end.
func (v *view) leave(prompt string, text []byte, end string) {
	var shown strings.Builder
	for _, c := range string(text) {
		shown.WriteString(glyph(c))
	}
	v.write(v.clear() + prompt + strings.ReplaceAll(shown.String(), "\n", "\r\n") + end)
}

// wrap cuts text into rows, and finds the cursor in them. It leaves the last column empty, since
// terminals differ in where they go from there.
func wrap(text string, cursor, limit int) (rows []string, row, column int) {
	var line strings.Builder
	used := 0
	breakLine := func() {
		rows, used = append(rows, line.String()), 0
		line.Reset()
	}
	for at, c := range text {
		if c != '\n' && used > 0 && used+columns(c) >= limit {
			breakLine()
		}
		if at <= cursor {
			row, column = len(rows), used
		}
		if c == '\n' {
			breakLine()
		} else {
			line.WriteString(glyph(c))
			used += columns(c)
		}
	}
	if cursor == len(text) {
		row, column = len(rows), used
	}
	return append(rows, line.String()), row, column
}

const tabColumns = 4

// glyph returns how to show a character, so that none can steer the terminal.
func glyph(c rune) string {
	switch {
	case c == '\t':
		return strings.Repeat(" ", tabColumns)
	case c != '\n' && unicode.IsControl(c):
		return string(utf8.RuneError)
	}
	return string(c)
}

func columns(c rune) int {
	switch kind := width.LookupRune(c).Kind(); {
	case c == '\t':
		return tabColumns
	case unicode.In(c, unicode.Mn, unicode.Me, unicode.Cf):
		return 0
	case kind == width.EastAsianWide || kind == width.EastAsianFullwidth:
		return 2
	}
	return 1
}
