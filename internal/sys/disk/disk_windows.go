package disk

import (
	"cmp"
	"os"

	"github.com/pkg/errors"
	"golang.org/x/sys/windows"
)

// noWait is nothing, as opening never waits.
const noWait = 0

// openDirect asks for overlapped reads too, without which those of one file take turns.
func openDirect(f *os.File) (*os.File, error) {
	twin, err := os.OpenFile(f.Name(), os.O_RDONLY|windows.O_FILE_FLAG_NO_BUFFERING|windows.O_FILE_FLAG_OVERLAPPED, 0)
	if err != nil {
		return nil, err
	}
	want, wantErr := f.Stat()
	got, gotErr := twin.Stat()
	if err := cmp.Or(wantErr, gotErr); err != nil || !os.SameFile(got, want) {
		twin.Close()
		return nil, cmp.Or(err, errors.Errorf("%s is now another file", f.Name()))
	}
	return twin, nil
}

func createScratch(path string, flag int) (*os.File, error) {
	return os.OpenFile(path, flag|windows.O_FILE_FLAG_DELETE_ON_CLOSE, 0o600)
}

// allocate relies on files not being sparse unless they are marked so.
func allocate(f *os.File, size int64) error { return f.Truncate(size) }

// rename returns only once the change is on the disk, since a directory cannot be synced.
func rename(from, to string) error {
	source, sourceErr := windows.UTF16PtrFromString(from)
	target, targetErr := windows.UTF16PtrFromString(to)
	err := cmp.Or(sourceErr, targetErr)
	if err == nil {
		err = windows.MoveFileEx(source, target, windows.MOVEFILE_REPLACE_EXISTING|windows.MOVEFILE_WRITE_THROUGH)
	}
	if err != nil {
		return &os.LinkError{Op: "rename", Old: from, New: to, Err: err}
	}
	return nil
}

func syncDir(string) error { return nil }
