package checkpoint_test

import (
	"fmt"
	"log"

	"github.com/sluice/sluice/moe/checkpoint"
)

func ExampleOpen() {
	ckpt, err := checkpoint.Open("../../testdata/models/glm4_moe/hf")
	if err != nil {
		log.Fatal(err)
	}
	defer ckpt.Close()

	fmt.Println(ckpt.Config().Family)
	for i := range ckpt.Layers() {
		layer, err := ckpt.Layer(i)
		if err != nil {
			fmt.Println(err)
			return
		}
		fmt.Printf("layer %d: %d of %d experts, %d bytes\n", i, layer.Router.TopK, layer.Experts, layer.ExpertBytes())
	}
	// Output:
	// glm4_moe
	// layer 0: 0 of 0 experts, 0 bytes
	// layer 1: 2 of 16 experts, 196608 bytes
}

// Dense weights have GGUF's names, even in a Hugging Face folder.
func ExampleCheckpoint_Matrix() {
	ckpt, err := checkpoint.Open("../../testdata/models/qwen3_moe/hf")
	if err != nil {
		log.Fatal(err)
	}
	defer ckpt.Close()

	keys, _ := ckpt.Matrix("blk.0.attn_k.weight", 128, 64)
	fmt.Println(keys.Type, keys.Size())
	_, err = ckpt.Matrix("blk.0.attn_q.weight", 128, 64)
	fmt.Println(err)
	// Output:
	// BF16 16384
	// tensor "model.layers.0.self_attn.q_proj.weight" has shape [256 64], but the configuration calls for [128 64]
}
