package mmap

import (
	"os"
	"unsafe"

	"golang.org/x/sys/windows"
)

const (
	granularity = 64 << 10 // of the offsets at which a view of a file may start
	memMapped   = 0x40000  // MEM_MAPPED: the type of a region that is such a view
)

func anonymous(n int) ([]byte, error) {
	return allocate(n, windows.MEM_RESERVE|windows.MEM_COMMIT, windows.PAGE_READWRITE)
}

func reserve(n int) ([]byte, error) { return allocate(n, windows.MEM_RESERVE, windows.PAGE_NOACCESS) }

func allocate(n int, kind, protection uint32) ([]byte, error) {
	start, err := windows.VirtualAlloc(0, uintptr(n), kind, protection)
	if err != nil {
		return nil, err
	}
	return bytesAt(start, n), nil
}

func guard(pages []byte) error {
	return windows.VirtualProtect(address(pages), uintptr(len(pages)), windows.PAGE_NOACCESS, new(uint32))
}

func readOnly(f *os.File, offset int64, n int) ([]byte, error) {
	return view(f, offset, n, windows.PAGE_READONLY, windows.FILE_MAP_READ)
}

func writable(f *os.File, n int) ([]byte, error) {
	return view(f, 0, n, windows.PAGE_READWRITE, windows.FILE_MAP_WRITE)
}

func view(f *os.File, offset int64, n int, protection, access uint32) ([]byte, error) {
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	section, err := windows.CreateFileMapping(windows.Handle(f.Fd()), nil, protection, 0, 0, nil)
	if err != nil {
		return nil, err
	}
	defer windows.CloseHandle(section) //nolint:errcheck // the view holds it open

	// A view may not be asked to pass the file's end, but it has the whole of the last page.
	first, end := offset-offset%granularity, offset+int64(n)
	if end-info.Size() < int64(os.Getpagesize()) {
		end = min(end, info.Size())
	}
	start, err := windows.MapViewOfFile(section, access, uint32(first>>32), uint32(first), uintptr(end-first))
	if err != nil {
		return nil, err
	}
	return bytesAt(start+uintptr(offset-first), n), nil
}

func unmap(mapping []byte) error {
	var region windows.MemoryBasicInformation
	if err := windows.VirtualQuery(address(mapping), &region, unsafe.Sizeof(region)); err != nil {
		return err
	}
	if region.Type == memMapped {
		return windows.UnmapViewOfFile(region.AllocationBase)
	}
	return windows.VirtualFree(region.AllocationBase, 0, windows.MEM_RELEASE)
}

func address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

func bytesAt(start uintptr, n int) []byte { return unsafe.Slice((*byte)(unsafe.Add(nil, start)), n) }
