// Generate compiles the kernels in src to the PTX in ptx, with the nvcc on PATH.
//
//	go run ./generate [NAME ...]
//
// It builds every module, or those compiled from src/NAME.cu. One that reads weights is built again
// with ALL_FORMATS. That follows in the same file, after a form feed, so that no merge can part the
// two. A file whose PTX is unchanged is left alone.
//
// The committed files come from CUDA 12.0, because PTX needs a driver as new as its compiler.
package main

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"io"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/pkg/errors"
)

func main() {
	log.SetFlags(0)
	if err := run(os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(names []string) error {
	if len(names) == 0 {
		sources, err := filepath.Glob("src/*.cu")
		if err != nil {
			return err
		}
		for _, path := range sources {
			names = append(names, strings.TrimSuffix(filepath.Base(path), ".cu"))
		}
	}
	errs := make([]error, len(names))
	cores := make(chan struct{}, runtime.GOMAXPROCS(0))
	var wg sync.WaitGroup
	for i, name := range names {
		wg.Go(func() {
			cores <- struct{}{}
			errs[i] = errors.Wrap(build(name), name)
			<-cores
		})
	}
	wg.Wait()
	return cmp.Or(errs...)
}

// noise matches comments, which name the compiler's build, and blank lines. The marks of
// common.cuh have no space after their slashes.
var noise = regexp.MustCompile(`(?m)^[ \t]*(//( .*)?)?\n`)

func build(name string) error {
	dir, err := os.MkdirTemp("", "ptx")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if err := os.WriteFile(filepath.Join(dir, "codebooks.cuh"), codebooks(), 0o644); err != nil {
		return err
	}
	ptx, err := compile(name, dir)
	if err != nil {
		return err
	}
	if bytes.Contains(ptx, []byte("SERVED_TYPES")) {
		second, err := compile(name, dir, "-DALL_FORMATS", "-I", dir)
		if err != nil {
			return err
		}
		ptx = slices.Concat(ptx, []byte{'\f'}, second)
	}
	return store("ptx/"+name+".ptx.gz", ptx)
}

// compile returns the PTX of src/NAME.cu, which it makes in dir.
func compile(name, dir string, flags ...string) ([]byte, error) {
	out := filepath.Join(dir, name+".ptx")
	// Without contraction, the same expression rounds the same way in every kernel that has it.
	nvcc := exec.Command("nvcc", append(flags, "-ptx", "-arch=compute_75", "-std=c++17", "-fmad=false", "-o", out, "src/"+name+".cu")...)
	nvcc.Stderr = os.Stderr
	if err := nvcc.Run(); err != nil {
		return nil, errors.Wrap(err, "nvcc")
	}
	ptx, err := os.ReadFile(out)
	return noise.ReplaceAll(ptx, nil), err
}

// store compares contents rather than files, because compressors change between releases of Go.
func store(path string, ptx []byte) error {
	if old, err := load(path); err == nil && slices.Equal(old, ptx) {
		return nil
	}
	var packed bytes.Buffer
	w, err := gzip.NewWriterLevel(&packed, gzip.BestCompression)
	if err != nil {
		return err
	}
	_, err = w.Write(ptx)
	if err = cmp.Or(err, w.Close()); err != nil {
		return err
	}
	return os.WriteFile(path, packed.Bytes(), 0o644)
}

func load(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	r, err := gzip.NewReader(f)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(r)
}
