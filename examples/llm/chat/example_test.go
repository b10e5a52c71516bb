package chat_test

import (
	"context"
	"fmt"
	"log"

	"github.com/sluice/sluice/examples/llm/chat"
	"github.com/sluice/sluice/examples/llm/tokenizer"
)

func Example() {
	tok, err := tokenizer.Open("testdata/model")
	if err != nil {
		log.Fatal(err)
	}
	ctx := context.Background()
	template, err := chat.Load(ctx, tok)
	if err != nil {
		log.Fatal(err)
	}
	request := chat.Request{Messages: []chat.Message{{Role: chat.System, Content: "Be brief."}}}
	for _, question := range []string{"Hello", "Bye"} {
		request.Messages = append(request.Messages, chat.Message{Role: chat.User, Content: question})
		prompt, err := template.Prompt(ctx, request)
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(tok.Decode(prompt.IDs))

		reply, _ := tok.Encode("Hi") // a model would continue prompt.IDs
		request.Messages = append(request.Messages, template.Parse(prompt, reply))
	}
	// Output:
	// <|open|>system: Be brief.<|close|><|open|>user: Hello<|close|><|open|>assistant:
	// <|open|>system: Be brief.<|close|><|open|>user: Hello<|close|><|open|>assistant: Hi<|close|><|open|>user: Bye<|close|><|open|>assistant:
}
