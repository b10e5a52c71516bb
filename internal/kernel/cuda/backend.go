// Package cuda lowers operations to kernels for NVIDIA GPUs of compute capability 7.5 and up.
//
// It only makes [device.Kernel] values, so it needs neither cgo nor a driver. The kernels are in
// src, and go generate compiles each .cu file there to the PTX that is embedded from ptx. Every
// kernel takes one struct, which has a twin of the same layout beside the Go code that launches it.
package cuda

//go:generate go run ./generate

import (
	"cmp"
	"sync"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

type backend struct {
	dev     device.Device
	info    device.Info
	modules library
}

// New returns the backend for dev, which is a CUDA device.
func New(dev device.Device) kernel.Backend {
	info := dev.Info()
	return &backend{dev: dev, info: info, modules: library{capability: info.Capability, byName: map[string][]variant{}}}
}

// overlaps reports whether a kernel starts while those ahead of it still run.
func (b *backend) overlaps() bool { return b.info.Capability >= 90 }

// Prepare has the driver compile, all at once, the modules that a model of these types runs.
func (b *backend) Prepare(types []quant.Type) error {
	modules := b.weightModules(types)
	for _, name := range sequenceModules {
		modules = append(modules, b.modules.named(name))
	}
	errs := make([]error, len(modules))
	var wg sync.WaitGroup
	for i, m := range modules {
		wg.Go(func() { errs[i] = b.dev.Load(m) })
	}
	wg.Wait()
	return cmp.Or(errs...)
}

// Scratch lowers each operation alone and without launches. Fusing them never needs more.
func (b *backend) Scratch(ops []kernel.Op) (peak int) {
	for i := range ops {
		if !b.usesScratch(ops[i]) {
			continue
		}
		l := b.begin(ops[i : i+1])
		l.sizing = true
		_ = l.run() // Lower reports it
		peak = max(peak, l.scratchUsed)
		l.end()
	}
	return peak
}

// usesScratch rules out most of a token's operations at a glance.
func (b *backend) usesScratch(op kernel.Op) bool {
	switch op := op.(type) {
	case *kernel.Combine, *kernel.Binary, *kernel.RMSNorm, *kernel.Rope, *kernel.Route, *kernel.AddProduct:
		return false
	case *kernel.MatMul:
		return !b.vectorised(op)
	}
	return true
}

func (b *backend) Lower(dst []device.Kernel, ops []kernel.Op, ws kernel.Workspace) ([]device.Kernel, error) {
	l := b.begin(ops)
	defer l.end()
	l.kernels, l.ws = dst, ws
	if err := l.run(); err != nil {
		return dst, err
	}
	return l.kernels, nil
}
