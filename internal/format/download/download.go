// Package download reads the small files that come with a model, as a download or an editor left
// them.
package download

import (
	"bytes"
	"io"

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
func Text(file io.Reader) io.Reader {
	return transform.NewReader(file, unicode.BOMOverride(transform.Nop))
}
