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
	conversation, err := template.Start("Be brief.")
	if err != nil {
		log.Fatal(err)
	}
	for _, question := range []string{"Hello", "Bye"} {
		prompt, err := conversation.Ask(ctx, question)
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(tok.Decode(prompt.IDs))

		reply, _ := tok.Encode("Hi") // a model would continue prompt.IDs
		if err := conversation.Answer(reply); err != nil {
			log.Fatal(err)
		}
	}
	// Output:
	// <|open|>system: Be brief.<|close|><|open|>user: Hello<|close|><|open|>assistant:
	// <|open|>system: Be brief.<|close|><|open|>user: Hello<|close|><|open|>assistant: Hi<|close|><|open|>user: Bye<|close|><|open|>assistant:
}
