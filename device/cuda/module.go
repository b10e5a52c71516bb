//go:build gpu

package cuda

/*
#include <stdlib.h>
#include "driver.h"

static CUresult load_module(CUmodule *module, const char *ptx, char *log, size_t size) {
	CUjit_option options[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
	void *values[] = {log, (void *)size};
	return cuModuleLoadDataEx(module, ptx, 2, options, values);
}
*/
import "C"

import (
	stderrors "errors"
	"strings"
	"sync"
	"unsafe"

	"github.com/pkg/errors"
	"gorgonia.org/cu"

	"github.com/sluice/sluice/device"
)

func (g *gpu) Load(m *device.Module) error {
	_, err := g.module(m)
	return err
}

// module compiles m once, however many ask, and different modules side by side. A failure is
// forgotten, since it may have been for want of memory.
func (g *gpu) module(m *device.Module) (C.CUmodule, error) {
	if m == nil || m.PTX == nil {
		return nil, errors.New("cannot load a module that has no PTX")
	}
	if err := g.state.Err(); err != nil {
		return nil, err
	}
	g.mu.Lock()
	load := g.modules[m]
	if load == nil {
		load = sync.OnceValues(func() (C.CUmodule, error) {
			module, err := g.compile(m)
			if err != nil {
				g.mu.Lock()
				defer g.mu.Unlock()
				delete(g.modules, m)
			}
			return module, errors.Wrapf(err, "loading module %q", m.Name)
		})
		g.modules[m] = load
	}
	g.mu.Unlock()
	return load()
}

func (g *gpu) compile(m *device.Module) (C.CUmodule, error) {
	source, err := m.PTX()
	if err != nil {
		return nil, err
	}
	ptx := C.CString(source)
	defer C.free(unsafe.Pointer(ptx))
	var module C.CUmodule
	log := make([]C.char, 4096)
	err = g.do(func() error { return status(C.load_module(&module, ptx, &log[0], C.size_t(len(log)-1))) }) //nolint:gocritic // it sees the code that cgo generates
	if errors.Is(err, driverError(C.CUDA_ERROR_UNSUPPORTED_PTX_VERSION)) {
		v := cu.Version()
		err = errors.Wrapf(err, "the NVIDIA driver supports CUDA %d.%d, which is too old for this code: update the driver", v/1000, v%1000/10)
	}
	if text := strings.Fields(C.GoString(&log[0])); err != nil && len(text) > 0 {
		err = errors.Wrap(err, strings.Join(text, " "))
	}
	return module, err
}

func (g *gpu) unloadModules() (err error) {
	g.mu.Lock()
	modules := g.modules
	g.modules = make(map[*device.Module]func() (C.CUmodule, error))
	g.mu.Unlock()
	for _, load := range modules {
		if module, failed := load(); failed == nil {
			err = stderrors.Join(err, g.undo(func() error { return status(C.cuModuleUnload(module)) }))
		}
	}
	return err
}

// A function is a module's entry point.
type function struct {
	handle C.handle
	shared int // the dynamic shared memory that a launch may ask for
}

// function looks up the entry point of k, and lets it have the shared memory that k asks for.
func (g *gpu) function(k *device.Kernel) (function, error) {
	module, err := g.module(k.Module)
	if err != nil {
		return function{}, err
	}
	name := C.CString(k.Name)
	defer C.free(unsafe.Pointer(name))
	var f C.CUfunction
	var shared C.int
	err = g.do(func() error {
		if err := status(C.cuModuleGetFunction(&f, module, name)); err != nil { //nolint:gocritic // it sees the code that cgo generates
			return errors.Wrapf(err, "looking in module %q", k.Module.Name)
		}
		err := status(C.cuFuncGetAttribute(&shared, C.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, f))
		if err == nil && k.Shared > int(shared) {
			shared, err = g.raiseShared(f)
		}
		return err
	})
	if err == nil && k.Shared > int(shared) {
		err = errors.Errorf("it asks for %d bytes of shared memory, and %s has %d for it", k.Shared, g.info.Name, shared)
	}
	return function{C.handle(uintptr(unsafe.Pointer(f))), int(shared)}, err
}

// raiseShared goes straight to the most there is, so that no stream lowers what another raised.
func (g *gpu) raiseShared(f C.CUfunction) (C.int, error) {
	var static C.int
	if err := status(C.cuFuncGetAttribute(&static, C.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, f)); err != nil {
		return 0, err
	}
	most := C.int(g.info.MaxShared) - static
	return most, status(C.cuFuncSetAttribute(f, C.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most))
}
