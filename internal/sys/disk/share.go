package disk

import "os"

// Free returns how many more bytes this user may write in the file system of dir.
func Free(dir string) (uint64, error) { return free(dir) }

// TryLock takes the lock on f, unless another open file has it. Closing f gives it up. It is the
// lock that Python's filelock takes.
func TryLock(f *os.File) (locked bool, err error) { return tryLock(f) }
