package engine_test

import (
	"context"
	"fmt"
	"log"
	"math"
	"sync"

	"github.com/sluice/sluice/examples/llm/chat"
	"github.com/sluice/sluice/examples/llm/engine"
	"github.com/sluice/sluice/examples/llm/sample"
	"github.com/sluice/sluice/ops"
)

const gopherMoE = "../../internal/cli/gopher-moe.gguf"

func open(path string) *engine.Engine {
	e, err := engine.Open(context.Background(), path, engine.Options{})
	if err != nil {
		log.Fatal(err)
	}
	return e
}

// From a path to streamed text, with a quarter of the experts resident.
func Example() {
	ctx := context.Background()
	e, err := engine.Open(ctx, gopherMoE, engine.Options{}, ops.ExpertShare(0.25))
	if err != nil {
		log.Fatal(err)
	}
	defer e.Close()
	greedy := engine.Settings{Sampling: &sample.Config{}, Stop: []string{"\n"}}
	for out, err := range e.Complete(ctx, "func BenchmarkSum(b *testing", greedy) {
		if err != nil {
			log.Print(err)
		}
		fmt.Print(out.Text)
	}
	// Output: .B) {
}

// Requests from many goroutines share the engine's steps.
func ExampleEngine() {
	e := open(gopherMoE)
	defer e.Close()
	lines := []string{"func TestSum(t *testing", "func BenchmarkSum(b *testing"}
	var all sync.WaitGroup
	for i, prompt := range lines {
		all.Go(func() {
			for out := range e.Complete(context.Background(), prompt, engine.Settings{MaxTokens: 2, Sampling: &sample.Config{}}) {
				lines[i] += out.Text
			}
		})
	}
	all.Wait()
	fmt.Printf("%q\n", lines)
	// Output: ["func TestSum(t *testing.T)" "func BenchmarkSum(b *testing.B)"]
}

// A hook on the logits allows only some tokens.
func ExampleSettings_hook() {
	e := open(gopherMoE)
	defer e.Close()
	tok, _ := e.Files().Tokenizer()
	settings := engine.Settings{MaxTokens: 1, Sampling: &sample.Config{}, Hook: func(_ []int, logits []float32) error {
		for id := range logits {
			if text := tok.Decode([]int{id}); text != " true" && text != " nil" {
				logits[id] = float32(math.Inf(-1))
			}
		}
		return nil
	}}
	for out := range e.Complete(context.Background(), "\tif err !=", settings) {
		fmt.Print(out.Text)
	}
	// Output: nil
}

// A conversation with a tool. It takes a model with a chat template, such as Granite.
func ExampleEngine_Chat() {
	e := open("granite-3.1-1b-a400m-instruct")
	defer e.Close()
	conversation := chat.Request{
		Messages: []chat.Message{{Role: chat.User, Content: "What time is it?"}},
		Tools:    []chat.Function{{Name: "now", Description: "Returns the time."}},
	}
	for out, err := range e.Chat(context.Background(), conversation, engine.Settings{}) {
		if err != nil {
			log.Print(err)
		}
		fmt.Print(out.Text)
		for _, call := range out.ToolCalls {
			fmt.Printf("%s(%s)\n", call.Name, call.Arguments)
		}
	}
}
