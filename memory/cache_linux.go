package memory

import (
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// mapFlags faults a mapping's pages in at once, which threads can do side by side. Left to the
// driver, it happens under the driver's lock.
const mapFlags = unix.MAP_SHARED | unix.MAP_POPULATE

// openDirect opens f again by its descriptor, since its name may by now be another file's.
func openDirect(f *os.File) (directFile, error) {
	return os.OpenFile("/proc/self/fd/"+strconv.Itoa(int(f.Fd())), os.O_RDONLY|unix.O_DIRECT, 0)
}
