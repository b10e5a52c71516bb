package cuda

import (
	"bufio"
	"compress/gzip"
	"embed"
	"fmt"
	"io"
	"strings"
	"sync"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
)

//go:embed ptx/*.ptx.gz
var compiled embed.FS

// A typeSet has bit t set for each weight type t in it.
type typeSet uint64

func setOf(t quant.Type) typeSet { return 1 << t }

// basicTypes are those that a module's first build has code for. Its second has all of them,
// and is twice as much for the driver to read. See with_format in formats.cuh.
const basicTypes typeSet = 1<<quant.F32 | 1<<quant.F16 | 1<<quant.BF16 |
	1<<quant.Q4_0 | 1<<quant.Q4_1 | 1<<quant.Q5_0 | 1<<quant.Q5_1 | 1<<quant.Q8_0 |
	1<<quant.Q2_K | 1<<quant.Q3_K | 1<<quant.Q4_K | 1<<quant.Q5_K | 1<<quant.Q6_K |
	1<<quant.IQ4_NL | 1<<quant.IQ4_XS | 1<<quant.MXFP4

// A library holds the modules of one device.
type library struct {
	capability int

	mu     sync.Mutex
	byName map[string][]variant
}

// A variant is a module with the code for some weight types, and for no others. Which variant runs
// a type makes no difference to the result.
type variant struct {
	types  typeSet
	module *device.Module
}

// named returns the module compiled from src/NAME.cu, which reads no weights.
func (lib *library) named(name string) *device.Module { return lib.serving(name, 0) }

// serving returns a variant of src/NAME.cu that serves the given types: a known one if possible.
func (lib *library) serving(name string, types typeSet) *device.Module {
	lib.mu.Lock()
	defer lib.mu.Unlock()
	for _, v := range lib.byName[name] {
		if types&^v.types == 0 {
			return v.module
		}
	}
	m := &device.Module{Name: name, PTX: func() (string, error) { return source(name, lib.capability, types) }}
	lib.byName[name] = append(lib.byName[name], variant{types, m})
	return m
}

// source returns a module's PTX for a compute capability and some weight types. It is compiled for
// 7.5 and all types, with the places that differ marked: see SINCE and served_types in common.cuh.
func source(name string, capability int, types typeSet) (string, error) {
	f, err := compiled.Open("ptx/" + name + ".ptx.gz")
	if err != nil {
		return "", errors.WithStack(err)
	}
	defer f.Close()
	r, err := gzip.NewReader(f)
	if err != nil {
		return "", errors.Wrapf(err, "module %s", name)
	}
	builds := bufio.NewReader(r)
	ptx, err := builds.ReadString('\f')
	if err == nil && types&^basicTypes != 0 {
		ptx, err = builds.ReadString('\f')
	}
	if err != nil && !errors.Is(err, io.EOF) {
		return "", errors.Wrapf(err, "module %s", name)
	}
	target := 75
	edits := []string{"SERVED_TYPES", fmt.Sprintf("%#x", types)}
	for _, level := range []int{80, 90} {
		if capability >= level {
			target = level
			edits = append(edits, fmt.Sprintf("//since%d ", level), "", fmt.Sprintf("/*before%d*/", level), "//")
		}
	}
	edits = append(edits, ".target sm_75", fmt.Sprintf(".target sm_%d", target))
	return strings.NewReplacer(edits...).Replace(strings.TrimSuffix(ptx, "\f")), nil
}
