package download

import (
	"bytes"
	"cmp"
	"io"
	"unicode/utf8"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/pkg/errors"
)

// Limits on a JSON file.
const (
	maxJSONBytes   = 32 << 20 // apart from indentation, which is up to each editor and can be most of the file
	maxLooseBytes  = 4 << 20  // if it is not UTF-8: each stray byte decodes to three
	maxStringBytes = 1 << 20
	maxKeyBytes    = 64 << 10 // a decoder's error holds every key on the way to it, several times over
	maxDepth       = 64
)

// marks limits the punctuation and nulls in a JSON file, inside strings or not. Decoded, three bytes such as
// "{}," can take hundreds, so a limit on the file's size is no limit on memory.
var marks = []struct {
	mark, what string
	limit      int
}{{"{", "objects", 1 << 17}, {"[", "lists", 3 << 18}, {":", "keys", 1 << 19}, {",", "values", 3 << 19}, {"null", "nulls", 1 << 17}}

// ReadJSON returns the text of a JSON file of the given size, if it is cheap enough to decode.
func ReadJSON(name string, file io.Reader, size int64) ([]byte, error) {
	lines := &unindented{text: make([]byte, 0, min(size, maxJSONBytes))}
	if _, err := io.Copy(lines, Text(file)); err != nil {
		return nil, errors.Wrap(err, name)
	}
	return lines.text, cmp.Or(Check(name, lines.text), checkCost(name, lines.text))
}

func checkCost(name string, text []byte) error {
	for _, m := range marks {
		if n := bytes.Count(text, []byte(m.mark)); n > m.limit {
			return errors.Errorf("%s has about %d %s, over the limit of %d", name, n, m.what, m.limit)
		}
	}
	quoted := text[:bytes.LastIndexByte(text, '"')+1] // a download may end within a character
	if len(text) > maxLooseBytes && !utf8.Valid(quoted) {
		return errors.Errorf("%s is not UTF-8", name)
	}
	switch most := measure(text); {
	case most.stringBytes > maxStringBytes:
		return errors.Errorf("%s has a string of %d bytes, over the limit of %d", name, most.stringBytes, maxStringBytes)
	case most.keyBytes > maxKeyBytes:
		return errors.Errorf("%s has a key of %d bytes, over the limit of %d", name, most.keyBytes, maxKeyBytes)
	case most.depth > maxDepth:
		return errors.Errorf("%s is nested %d deep, over the limit of %d", name, most.depth, maxDepth)
	}
	return nil
}

type extent struct{ stringBytes, keyBytes, depth int }

// measure returns the most that text reaches of each extent.
func measure(text []byte) (most extent) {
	var last, depth int
	for i := 0; i < len(text); i++ {
		switch text[i] {
		case '{', '[':
			depth++
			most.depth = max(most.depth, depth)
		case '}', ']':
			depth--
		case ':':
			most.keyBytes = max(most.keyBytes, last)
		case '"':
			if last = stringLength(text[i+1:]); last < 0 {
				return most // the decoder stops here too, and says where
			}
			most.stringBytes = max(most.stringBytes, last)
			i += last + 1
		}
	}
	return most
}

// stringLength returns how far it is to the closing quote, or -1 if this line has none.
func stringLength(text []byte) int {
	for i := 0; i < len(text) && text[i] != '\n'; i++ {
		switch text[i] {
		case '\\':
			i++
		case '"':
			return i
		}
	}
	return -1
}

// unindented collects lines without their indentation. No JSON string spans two lines, so none changes.
type unindented struct {
	text   []byte
	inLine bool
}

func (u *unindented) Write(p []byte) (int, error) {
	text, inLine := u.text, u.inLine
	for i, b := range p {
		if !inLine && (b == ' ' || b == '\t') {
			continue
		}
		if len(text) == maxJSONBytes {
			return i, errors.Errorf("apart from indentation, its text is over the limit of %d bytes", maxJSONBytes)
		}
		text, inLine = append(text, b), b != '\n'
	}
	u.text, u.inLine = text, inLine
	return len(p), nil
}

// lenient accepts a key that was added again and a stray byte. So does encoding/json, in twice the time.
var lenient = json.JoinOptions(jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))

// DecodeJSON decodes what [ReadJSON] returned. People edit these files by hand, so a syntax error gives
// its line.
func DecodeJSON[T any](name string, text []byte, v *T) error {
	err := json.Unmarshal(text, v, lenient)
	if syntax := new(jsontext.SyntacticError); errors.As(err, &syntax) {
		line := 1 + bytes.Count(text[:syntax.ByteOffset], []byte("\n"))
		return errors.Wrapf(syntax.Err, "%s is not valid JSON at line %d", name, line)
	}
	if bad := new(json.SemanticError); errors.As(err, &bad) && bad.Err != nil {
		return errors.Wrapf(bad.Err, "%s at %.80q", name, bad.JSONPointer)
	}
	return errors.Wrap(err, name)
}
