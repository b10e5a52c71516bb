package textfile

import (
	"bytes"
	"encoding/json"
	"regexp"

	"github.com/pkg/errors"
)

// ReadJSON decodes a file of at most limit bytes. People edit these files by hand, so a syntax error
// gives its line.
func ReadJSON[T any](path string, limit int64, v *T) error {
	text, err := Read(path, limit)
	if err != nil {
		return err
	}
	return decodeJSON(path, text, v)
}

// stringOrNonFinite matches strings too, so as to pass over the words within them.
var stringOrNonFinite = regexp.MustCompile(`"(?:[^"\\\n]|\\.)*"|-?Infinity|NaN`)

// ReadConfig is [ReadJSON] for a small file of settings. The Infinity and NaN that Python writes
// there are not JSON. They read as strings, which is an error only where a number is wanted.
func ReadConfig[T any](path string, limit int64, v *T) error {
	text, err := Read(path, limit)
	if err != nil {
		return err
	}
	return decodeJSON(path, stringOrNonFinite.ReplaceAllFunc(text, func(token []byte) []byte {
		if token[0] == '"' {
			return token
		}
		return []byte(`"` + string(token) + `"`)
	}), v)
}

func decodeJSON[T any](path string, text []byte, v *T) error {
	if err := CheckDownload(path, text); err != nil {
		return err
	}
	err := json.Unmarshal(text, v)
	if syntax := new(json.SyntaxError); errors.As(err, &syntax) {
		line := 1 + bytes.Count(text[:max(syntax.Offset-1, 0)], []byte("\n"))
		return errors.Wrapf(err, "%s is not valid JSON at line %d", path, line)
	}
	return errors.Wrap(err, path)
}
