package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/examples/llm/chat"
	"github.com/sluice/sluice/examples/llm/tokenizer"
	"github.com/sluice/sluice/internal/testing/scripted"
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
	if want := free.IDs[:slices.Index(free.IDs, free.IDs[last])+1]; free.Stop != "length" || r.Stop != "end" || !slices.Equal(r.IDs, want) {
		t.Errorf("got %v, stopped by %s; want %v", r.IDs, r.Stop, want)
	}
}

func TestCommandsClearAndEndAChat(t *testing.T) {
	args := []string{"-model", folder(t, "qwen3_moe", "chat_template.jinja", rewriting), "-chat", "-system", "be", "-temp", "0", "-n", "2", "-json"}
	stdout, stderr := succeed(t, "one\n/usr\n /Clear \none\n/bye\nunread\n", args...)
	turns := parseResults(t, stdout)
	if len(turns) != 3 || !slices.Equal(turns[2].PromptIDs, turns[0].PromptIDs) || !strings.Contains(stderr, "cleared") {
		t.Errorf("got %+v, and %q", turns, stderr)
	}
}

func TestAFullContextDropsTheOldestTurnsAndSaysSo(t *testing.T) {
	path := folder(t, "qwen3_moe", "chat_template.jinja", rewriting)
	stdout, stderr := succeed(t, "A\nB\nC\nD\nE\nF\nG\nH\n", "-model", path, "-chat", "-system", "be", "-n", "4", "-logit-bias", "87=100", "-ctx", "64", "-json")
	turns := parseResults(t, stdout)
	last := must(tokenizer.Open(path)).Decode(turns[len(turns)-1].PromptIDs)
	if len(turns) != 8 || slices.ContainsFunc(turns, func(r result) bool { return r.Text != "xxxx" }) || !strings.Contains(stderr, "dropped the oldest") {
		t.Errorf("got %+v, and %q", turns, stderr)
	}
	if !strings.HasPrefix(last, "s:be<|endoftext|>u:") || strings.Contains(last, "u:A") || !strings.Contains(last, "u:G") {
		t.Errorf("the last prompt is %q", last)
	}
}

func TestReasoningIsShownApartAndAnOptionReachesTheTemplate(t *testing.T) {
	args := []string{"-model", scripted.Model(t), "-chat", "-prompt", "hi", "-temp", "0", "-repeat-penalty", "100", "-repeat-last-n", "8"}
	for id, bias := range scripted.Bias(scripted.Think, scripted.Hmm, scripted.EndThink, scripted.Hello, scripted.End) {
		args = append(args, "-logit-bias", fmt.Sprint(id, "=", bias))
	}
	if stdout, stderr := succeed(t, "", args...); stdout != "Hello\n" || !strings.HasPrefix(stderr, "[reasoning]\nHmm\n[end of reasoning]\n") {
		t.Errorf("printed %q and %q", stdout, stderr)
	}
	with, without := results(t, "", args...)[0], results(t, "", append(args, "-chat-option", "enable_thinking=False")...)[0]
	if with.Text != "Hello" || with.Reasoning != "Hmm" || !slices.Contains(without.PromptIDs, scripted.EndThink) {
		t.Errorf("got %+v, and without thinking %+v", with, without)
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
