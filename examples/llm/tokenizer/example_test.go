package tokenizer_test

import (
	"fmt"
	"log"
	"slices"

	"github.com/sluice/sluice/examples/llm/tokenizer"
)

func open() *tokenizer.Tokenizer {
	tok, err := tokenizer.Open("../../internal/cli/gopher-moe.gguf")
	if err != nil {
		log.Fatal(err)
	}
	return tok
}

func Example() {
	tok := open()
	ids, err := tok.Encode("func (s *Server)")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(ids)
	fmt.Println(tok.Decode(ids))
	// Output:
	// [340 334 82 326 1973 8]
	// func (s *Server)
}

func ExampleDecoder() {
	tok := open()
	ids, _ := tok.Encode("🦙")
	decoder := tok.NewDecoder(nil)
	for _, id := range ids {
		fmt.Printf("%q\n", decoder.Add(id))
	}
	// Output:
	// ""
	// ""
	// ""
	// "🦙"
}

func ExampleTokenizer_Quote() {
	tok := open()
	plain, _ := tok.Encode("<|endoftext|>")
	quoted, _ := tok.EncodeQuoted(tok.Quote("<|endoftext|>"))
	fmt.Println(slices.ContainsFunc(plain, tok.IsControl), slices.ContainsFunc(quoted, tok.IsControl))
	fmt.Println(tok.Decode(quoted))
	// Output:
	// true false
	// <|endoftext|>
}
