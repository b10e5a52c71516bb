package cuda

import (
	"compress/gzip"
	"embed"
	"fmt"
	"io"
	"strings"
	"sync"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

//go:embed ptx/*.ptx.gz
var compiled embed.FS

// A library holds the modules of one device.
type library struct {
	capability int

	mu     sync.Mutex
	byName map[string]*device.Module
}

// named returns the module compiled from src/NAME.cu.
func (lib *library) named(name string) *device.Module {
	lib.mu.Lock()
	defer lib.mu.Unlock()
	m := lib.byName[name]
	if m == nil {
		m = &device.Module{Name: name, PTX: func() (string, error) { return source(name, lib.capability) }}
		if lib.byName == nil {
			lib.byName = map[string]*device.Module{}
		}
		lib.byName[name] = m
	}
	return m
}

// source returns a module's PTX for a compute capability. It is compiled for 7.5, and has the lines
// that differ for later ones marked: see SINCE in common.cuh.
func source(name string, capability int) (string, error) {
	f, err := compiled.Open("ptx/" + name + ".ptx.gz")
	if err != nil {
		return "", errors.WithStack(err)
	}
	defer f.Close()
	r, err := gzip.NewReader(f)
	if err != nil {
		return "", errors.Wrapf(err, "module %s", name)
	}
	ptx, err := io.ReadAll(r)
	if err != nil {
		return "", errors.Wrapf(err, "module %s", name)
	}
	target := 75
	var edits []string
	for _, level := range []int{80, 90} {
		if capability >= level {
			target = level
			edits = append(edits, fmt.Sprintf("//since%d ", level), "", fmt.Sprintf("/*before%d*/", level), "//")
		}
	}
	edits = append(edits, ".target sm_75", fmt.Sprintf(".target sm_%d", target))
	return strings.NewReplacer(edits...).Replace(string(ptx)), nil
}
