// Package download reads the small files that come with a model, as a download or an editor left
// them.
package download

import (
	"bytes"
	"encoding/json"
	"unicode/utf8"

	"github.com/pkg/errors"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// HeadBytes is how much of a file [Check] looks at.
const HeadBytes = 256

// Check fails if a file starts like one of the things that a failed download leaves.
func Check(name string, head []byte) error {
	text := bytes.ToLower(bytes.TrimLeft(head[:min(len(head), HeadBytes)], "\ufeff \t\r\n"))
	switch {
	case len(head) == 0:
		return errors.Errorf("%s is empty: its download was cut short", name)
	case bytes.HasPrefix(text, []byte("version https://git-lfs")):
		return errors.Errorf("%s is a Git LFS pointer, not the file itself: run \"git lfs pull\"", name)
	case bytes.HasPrefix(text, []byte("<!doctype")), bytes.HasPrefix(text, []byte("<html")):
		return errors.Errorf("%s is an HTML page, not the file itself: download it again", name)
	}
	return nil
}

// Text returns a file's text without its byte order mark.
func Text(name string, data []byte) ([]byte, error) {
	if len(data) == 0 || data[0] < utf8.RuneSelf { // it has none, and need not be copied
		return data, nil
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	return text, errors.Wrap(err, name)
}

// marks limits the punctuation in a JSON file, inside strings or not. Decoded, three bytes such as
// "{}," can take hundreds, so a limit on the file's size is no limit on memory.
var marks = []struct {
	mark, what string
	limit      int
}{{"{", "objects", 1 << 17}, {"[", "lists", 3 << 18}, {":", "keys", 1 << 19}, {",", "values", 3 << 19}}

// DecodeJSON decodes a file. People edit these by hand, so a syntax error gives its line.
func DecodeJSON[T any](name string, data []byte, v *T) error {
	if err := Check(name, data); err != nil {
		return err
	}
	text, err := Text(name, data)
	if err != nil {
		return err
	}
	for _, m := range marks {
		if n := bytes.Count(text, []byte(m.mark)); n > m.limit {
			return errors.Errorf("%s has about %d %s, over the limit of %d", name, n, m.what, m.limit)
		}
	}
	err = json.Unmarshal(text, v)
	if syntax := new(json.SyntaxError); errors.As(err, &syntax) {
		return errors.Wrapf(err, "%s is not valid JSON at line %d", name, 1+bytes.Count(text[:max(syntax.Offset-1, 0)], []byte("\n")))
	}
	return errors.Wrap(err, name)
}
