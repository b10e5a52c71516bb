//go:build gpu

package cuda

// #include "driver.h"
import "C"

import (
	"fmt"
	"reflect"
	"slices"

	"gorgonia.org/cu"

	"github.com/sluice/sluice/device"
)

// fatal lists the results after which the driver fails every call in the context.
var fatal = []driverError{214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}

// A driverError is a CUresult other than success. It takes its text from the driver, which also
// knows the codes that are newer than gorgonia.org/cu.
type driverError int

func (e driverError) Error() string {
	var name, text *C.char
	if C.cuGetErrorName(C.CUresult(e), &name) != C.CUDA_SUCCESS || C.cuGetErrorString(C.CUresult(e), &text) != C.CUDA_SUCCESS { //nolint:gocritic // it sees the code that cgo generates
		return fmt.Sprintf("CUDA error %d", int(e))
	}
	return fmt.Sprintf("%s (%s)", C.GoString(text), C.GoString(name))
}

func (e driverError) Is(target error) bool {
	switch target {
	case device.ErrOutOfMemory:
		return e == C.CUDA_ERROR_OUT_OF_MEMORY
	case device.ErrContextPoisoned:
		return slices.Contains(fatal, e)
	}
	return false
}

func status(result C.CUresult) error {
	if result == C.CUDA_SUCCESS {
		return nil
	}
	return driverError(result)
}

// named converts an error of gorgonia.org/cu, whose type is an unexported integer, and leaves any
// other as it is.
func named(err error) error {
	if reflect.TypeOf(err) == reflect.TypeOf(cu.Success) {
		return driverError(reflect.ValueOf(err).Int())
	}
	return err
}
