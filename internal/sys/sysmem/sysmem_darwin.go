package sysmem

import "golang.org/x/sys/unix"

func available() (free, total int, err error) {
	size, err := unix.SysctlUint64("hw.memsize")
	if err != nil {
		return 0, 0, err
	}
	percentFree, err := unix.SysctlUint32("kern.memorystatus_level")
	if err != nil {
		return 0, 0, err
	}
	return int(size) / 100 * int(percentFree), int(size), nil
}
