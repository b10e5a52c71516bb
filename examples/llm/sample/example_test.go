package sample_test

import (
	"fmt"
	"log"

	"github.com/sluice/sluice/examples/llm/sample"
)

func Example() {
	sampler, err := sample.New(sample.Config{Temperature: 0.8, TopK: 40, TopP: 0.9, Seed: 1})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(sampler.Next([]float32{0.5, 9, -1, 2}))
	// Output: 1 <nil>
}
