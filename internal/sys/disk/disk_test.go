package disk_test

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/sluice/sluice/internal/sys/disk"
	"github.com/sluice/sluice/internal/sys/mmap"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestAScratchFileHasItsSizeAndLeavesNothingBehind(t *testing.T) {
	dir := t.TempDir()
	f, err := disk.CreateScratch(dir)
	check(t, err)
	check(t, disk.Allocate(f, 1<<20))
	info, err := f.Stat()
	check(t, err)
	check(t, f.Close())
	if left, err := os.ReadDir(dir); err != nil || len(left) > 0 || info.Size() != 1<<20 {
		t.Errorf("the file had %d bytes, and left %v (%v)", info.Size(), left, err)
	}
}

func TestRenameReplacesAFile(t *testing.T) {
	dir := t.TempDir()
	from, to := filepath.Join(dir, "new"), filepath.Join(dir, "café")
	check(t, os.WriteFile(from, []byte("new"), 0o600))
	check(t, os.WriteFile(to, []byte("older"), 0o600))
	check(t, disk.Rename(from, to))
	check(t, disk.SyncDir(dir))
	if got, err := os.ReadFile(to); string(got) != "new" {
		t.Errorf("the file has %q (%v)", got, err)
	}
	if err := disk.Rename(from, to); !os.IsNotExist(err) {
		t.Errorf("renaming it again gave %v", err)
	}
}

func TestDirectReadsGiveTheFilesBytes(t *testing.T) {
	path, data := filepath.Join(t.TempDir(), "file"), bytes.Repeat([]byte("abc"), disk.Block)
	check(t, os.WriteFile(path, data, 0o600))
	f, err := os.Open(path)
	check(t, err)
	defer f.Close()
	direct, err := disk.OpenDirect(f)
	if err != nil {
		t.Skipf("this file system has no direct reads: %v", err)
	}
	defer direct.Close()
	block, err := mmap.Anonymous(disk.Block)
	check(t, err)
	if _, err := direct.ReadAt(block, disk.Block); err != nil || !bytes.HasPrefix(data[disk.Block:], block) {
		t.Errorf("the second block starts with %q (%v)", block[:8], err)
	}
	check(t, mmap.Unmap(block))
}
