package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/examples/llm/chat"
)

// rewriting opens a reply differently from how it shows a past one, as the
// templates of reasoning models do.
const rewriting = `{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}` +
	`{% if add_generation_prompt %}a:hm {% endif %}`

func TestAChatReusesItsCacheAndRepliesAsIfItHadNot(t *testing.T) {
	const endOfText = 319
	for family, recurrent := range map[string]bool{"qwen3_moe": false, "qwen3_5_moe": true} {
		t.Run(family, func(t *testing.T) {
			common := []string{"-model", folder(t, family, "chat_template.jinja", rewriting), "-temp", "0", "-n", "4"}
			turns := results(t, "two <|endoftext|>\r\n\n  \nthree", append(common, "-chat", "-system", "be", "-prompt", "one")...)
			if len(turns) != 3 {
				t.Fatalf("%d turns", len(turns))
			}
			for i, r := range turns {
				if fresh := greedy(t, append(common, "-ids", idList(r.PromptIDs))...); !slices.Equal(r.IDs, fresh.IDs) {
					t.Errorf("turn %d gave %v, but %v from an empty cache", i, r.IDs, fresh.IDs)
				}
				ends := slices.DeleteFunc(slices.Clone(r.PromptIDs), func(id int) bool { return id != endOfText })
				if len(ends) != 2*i+2 {
					t.Errorf("turn %d has %d end tokens for %d messages", i, len(ends), 2*i+2)
				}
				if i == 0 {
					continue
				}
				before := turns[i-1].PromptIDs
				want := chat.CommonPrefix(before, r.PromptIDs)
				for recurrent && before[want-1] != endOfText { // back to the snapshot
					want--
				}
				if r.ReusedTokens != want {
					t.Errorf("turn %d reused %d tokens, want %d", i, r.ReusedTokens, want)
				}
			}
		})
	}
}

func TestAReplyEndsWhereTheTemplateSaysEvenIfNoSettingDoes(t *testing.T) {
	args := []string{"-chat", "-temp", "0", "-n", "4", "-model"}
	const source = `{% for m in messages %}{{ m.content }}{{ '<|over|>' if m.role == 'assistant' }}{% endfor %}`
	free := results(t, "hello", append(args, folder(t, "qwen3_moe", "chat_template.jinja", source))...)[0]
	last := len(free.IDs) - 1
	config := fmt.Sprintf(`{"added_tokens_decoder": {"%d": {"content": "<|over|>", "special": true}}}`, free.IDs[last])
	r := results(t, "hello", append(args, folder(t, "qwen3_moe", "chat_template.jinja", source, "tokenizer_config.json", config))...)[0]
	if want := free.IDs[:slices.Index(free.IDs, free.IDs[last])+1]; free.Stop != stopLength || r.Stop != stopEnd || !slices.Equal(r.IDs, want) {
		t.Errorf("got %v, stopped by %s; want %v", r.IDs, r.Stop, want)
	}
}

// A stalledInput cancels the run when it is read, and then never answers.
type stalledInput struct {
	cancel context.CancelFunc
	never  io.Reader
}

func (s stalledInput) Read(p []byte) (int, error) {
	s.cancel()
	return s.never.Read(p)
}

func TestAnInterruptEndsAChatThatAwaitsInput(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	never, w := io.Pipe()
	defer w.Close()
	var stderr strings.Builder
	args := []string{"-device", "cpu", "-model", folder(t, "qwen3_moe", "chat_template.jinja", rewriting), "-chat", "-prompt", "hi", "-n", "2"}
	if err := run(ctx, args, console(stalledInput{cancel, never}, io.Discard, &stderr)); err != nil || !strings.Contains(stderr.String(), "2 tokens") {
		t.Errorf("got %v, and the report:\n%s", err, &stderr)
	}
}
