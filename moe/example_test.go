package moe_test

import (
	"bytes"
	"fmt"
	"io"

	"github.com/sluice/sluice/moe"
)

// packed is a source of gated experts that lie one after another, each as gate, up and down.
type packed struct {
	data     io.ReaderAt
	partSize int
}

func (p packed) ReadExpert(expert int, part moe.Part, offset int, dst []byte) error {
	_, err := p.data.ReadAt(dst, int64((3*expert+int(part))*p.partSize+offset))
	return err
}

// A layer describes quantised experts in a store of your own. Runtime.NewMoE in package ops runs it.
func ExampleLayer() {
	const hidden, experts = 256, 8
	ffn := moe.FFN{Width: 512, Gate: moe.Q4_K, Up: moe.Q4_K, Down: moe.Q4_K, Activation: moe.SiLU}
	size := ffn.Size(hidden, moe.Up)
	router, err := moe.NewMatrix(experts, hidden, make([]float32, experts*hidden))
	if err != nil {
		panic(err)
	}
	layer := moe.Layer{
		Hidden: hidden, Experts: experts, FFN: ffn,
		Source: packed{bytes.NewReader(make([]byte, 3*experts*size)), size},
		Router: moe.Router{Weight: router, TopK: 2, Scoring: moe.Sigmoid, Normalize: true},
	}
	fmt.Println(layer.ExpertBytes(), layer.Validate())

	layer.Router.TopK = 9
	fmt.Println(layer.Validate())
	// Output:
	// 1769472 <nil>
	// router: top-k is 9, but must be from 1 to 8
}
