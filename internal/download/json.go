package download

import (
	"bytes"
	"encoding/json"
	"io"

	"github.com/pkg/errors"
)

// maxJSONBytes limits a JSON file apart from its indentation, which is up to each editor and can be
// more than half of the file.
const maxJSONBytes = 32 << 20

// marks limits the punctuation in a JSON file, inside strings or not. Decoded, three bytes such as
// "{}," can take hundreds, so a limit on the file's size is no limit on memory.
var marks = []struct {
	mark, what string
	limit      int
}{{"{", "objects", 1 << 17}, {"[", "lists", 3 << 18}, {":", "keys", 1 << 19}, {",", "values", 3 << 19}}

// ReadJSON returns the text of a JSON file of the given size, if it is cheap enough to decode.
func ReadJSON(name string, file io.Reader, size int64) ([]byte, error) {
	lines := &unindented{text: make([]byte, 0, min(size, maxJSONBytes))}
	if _, err := io.Copy(lines, Text(file)); err != nil {
		return nil, errors.Wrap(err, name)
	}
	for _, m := range marks {
		if n := bytes.Count(lines.text, []byte(m.mark)); n > m.limit {
			return nil, errors.Errorf("%s has about %d %s, over the limit of %d", name, n, m.what, m.limit)
		}
	}
	return lines.text, Check(name, lines.text)
}

// unindented collects lines without their indentation. No JSON string spans two lines, so none changes.
type unindented struct {
	text   []byte
	inLine bool
}

func (u *unindented) Write(p []byte) (int, error) {
	for i, b := range p {
		if !u.inLine && (b == ' ' || b == '\t') {
			continue
		}
		if len(u.text) == maxJSONBytes {
			return i, errors.Errorf("apart from indentation, its text is over the limit of %d bytes", maxJSONBytes)
		}
		u.text, u.inLine = append(u.text, b), b != '\n'
	}
	return len(p), nil
}

// DecodeJSON decodes what [ReadJSON] returned. People edit these files by hand, so a syntax error gives
// its line.
func DecodeJSON[T any](name string, text []byte, v *T) error {
	err := json.Unmarshal(text, v)
	if syntax := new(json.SyntaxError); errors.As(err, &syntax) {
		return errors.Wrapf(err, "%s is not valid JSON at line %d", name, 1+bytes.Count(text[:max(syntax.Offset-1, 0)], []byte("\n")))
	}
	return errors.Wrap(err, name)
}
