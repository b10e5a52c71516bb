// Package textfile reads the text files that come with a model, as a download or an editor left
// them.
package textfile

import (
	"bytes"
	"os"

	"github.com/pkg/errors"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Read returns the text of a regular file of at most limit bytes, without its byte order mark.
func Read(path string, limit int64) ([]byte, error) {
	switch info, err := os.Stat(path); {
	case err != nil:
		return nil, errors.WithStack(err)
	case !info.Mode().IsRegular(): // and so may never end
		return nil, errors.Errorf("%s is not a regular file", path)
	case info.Size() > limit:
		return nil, errors.Errorf("%s has %d bytes, over the limit of %d", path, info.Size(), limit)
	}
	raw, err := os.ReadFile(path)
	if err != nil {
		return nil, errors.WithStack(err)
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), raw)
	return text, errors.Wrap(err, path)
}

// HeadBytes is how much of a file [CheckDownload] looks at.
const HeadBytes = 256

// CheckDownload fails if a file starts like one of the things that a failed download leaves.
func CheckDownload(name string, head []byte) error {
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
