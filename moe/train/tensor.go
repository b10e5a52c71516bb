package train

import "github.com/sluice/sluice/internal/format/safetensors"

// A Tensor is a parameter that is not an expert, and that stays in the caller's memory. Package ops
// makes them from Gorgonia's nodes.
type Tensor struct {
	Name   string // how it is known from step to step, and in a save
	Shape  []int
	Values []float32
	Grad   []float32 // only [Store.Step] needs it

	// A tensor of float64 has these instead. It is stepped and saved at that precision.
	Values64, Grad64 []float64
}

func (t Tensor) dtype() safetensors.DType {
	if t.Values64 != nil {
		return safetensors.F64
	}
	return safetensors.F32
}

// lengths counts the values of the tensor and of its gradient.
func (t Tensor) lengths() (values, grad int) {
	if t.Values64 != nil {
		return len(t.Values64), len(t.Grad64)
	}
	return len(t.Values), len(t.Grad)
}

// bytes returns the memory of the tensor's values.
func (t Tensor) bytes() []byte {
	if t.Values64 != nil {
		return cast[byte](t.Values64)
	}
	return cast[byte](t.Values)
}

// floats returns the tensor's values as float32, in a copy if need be.
func (t Tensor) floats() []float32 {
	if t.Values64 == nil {
		return t.Values
	}
	values := make([]float32, len(t.Values64))
	for i, v := range t.Values64 {
		values[i] = float32(v)
	}
	return values
}
