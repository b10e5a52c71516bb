package sysmem

import (
	"unsafe"

	"golang.org/x/sys/windows"
)

var globalMemoryStatusEx = windows.NewLazySystemDLL("kernel32.dll").NewProc("GlobalMemoryStatusEx")

// memoryStatus is MEMORYSTATUSEX.
type memoryStatus struct {
	length, _                   uint32
	totalPhysical, freePhysical uint64
	_, freeCommit               uint64 // what can still be allocated, in RAM or the page file
	_                           [3]uint64
}

func available() (free, total int, err error) {
	status := memoryStatus{length: uint32(unsafe.Sizeof(memoryStatus{}))}
	if ok, _, err := globalMemoryStatusEx.Call(uintptr(unsafe.Pointer(&status))); ok == 0 {
		return 0, 0, err
	}
	return int(min(status.freePhysical, status.freeCommit)), int(status.totalPhysical), nil
}
