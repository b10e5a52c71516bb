package dataset

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/examples/llm/chat"
	"github.com/sluice/sluice/examples/llm/tokenizer"
)

func (r Reader) encode(ctx context.Context, rec *record) (e llm.Example, err error) {
	switch forms := rec.forms(); {
	case len(forms) == 0:
		err = errors.New(`it needs "messages", "prompt" and "completion", "text" or "ids"`)
	case len(forms) > 1:
		err = errors.Errorf("it is ambiguous, as it has %s", strings.Join(forms, ", and also "))
	case rec.Messages != nil:
		e, err = r.conversation(ctx, rec, nil, rec.Messages)
	case rec.Text != nil:
		e, err = r.completion("", *rec.Text)
	case rec.IDs != nil:
		e, err = literal(rec.IDs)
	case rec.Prompt.messages != nil && rec.Completion.messages != nil:
		e, err = r.conversation(ctx, rec, rec.Prompt.messages, rec.Completion.messages)
	case rec.Prompt.messages != nil || rec.Completion.messages != nil:
		err = errors.New("its prompt and its completion must both be text, or both be messages")
	default:
		e, err = r.completion(rec.Prompt.text, rec.Completion.text)
	}
	if err != nil {
		return e, err
	}
	return e, r.check(e)
}

func (r Reader) check(e llm.Example) error {
	if i := slices.IndexFunc(e.IDs, func(id int) bool { return id < 0 || id >= r.Vocabulary }); i >= 0 {
		return errors.Errorf("id %d is outside the vocabulary of %d", e.IDs[i], r.Vocabulary)
	}
	if len(e.IDs) > r.Longest {
		return errors.Errorf("it has %d tokens, and the context is %d: shorten it or take it out", len(e.IDs), r.Longest)
	}
	if e.Targets() == 0 {
		return errors.New("it has no token to learn: a chat needs a message of the assistant's, and anything else two tokens")
	}
	return nil
}

func literal(ids []*int) (e llm.Example, err error) {
	for _, id := range ids {
		if id == nil {
			return e, errors.New("an id is null")
		}
		e.IDs = append(e.IDs, *id)
	}
	return e, nil
}

// conversation counts the assistant's tokens among the messages that follow a prompt.
func (r Reader) conversation(ctx context.Context, rec *record, prompt, messages []message) (e llm.Example, err error) {
	template, err := r.Text.Template(ctx)
	if err != nil {
		return e, err
	}
	request, err := rec.request(slices.Concat(prompt, messages))
	if err != nil {
		return e, err
	}
	request.Now = r.Now
	if e.IDs, e.Counted, err = template.Example(ctx, request); err != nil || len(prompt) == 0 {
		return e, err
	}
	request.Messages = request.Messages[:len(prompt)]
	opening, err := template.Prompt(ctx, request)
	clear(e.Counted[:chat.CommonPrefix(opening.IDs, e.IDs)])
	return e, err
}

// completion gives the prompt the ids that it will have when it is continued, even where a token of the
// whole text would span both.
func (r Reader) completion(prompt, completion string) (llm.Example, error) {
	tok, err := r.Text.Tokenizer()
	if err != nil {
		return llm.Example{}, err
	}
	if prompt+completion == "" {
		return llm.Example{}, errors.New("its text is empty")
	}
	head, err := tok.EncodePrompt(prompt)
	ids, wholeErr := tok.EncodePrompt(prompt + completion)
	if err = cmp.Or(err, wholeErr); err != nil {
		return llm.Example{}, err
	}
	if chat.CommonPrefix(head, ids) < len(head) {
		if tail, err := tok.Encode(completion); err == nil && tok.Decode(slices.Concat(head, tail)) == tok.Decode(ids) {
			ids = slices.Concat(head, tail)
		}
	}
	ids = ended(tok, ids)
	return llm.Example{IDs: ids, Counted: countFrom(chat.CommonPrefix(head, ids), len(ids))}, nil
}

// ended returns ids with an end token last, so that the model learns to stop.
func ended(tok *tokenizer.Tokenizer, ids []int) []int {
	ends := tok.Ends()
	if len(ends) == 0 || len(ids) > 0 && slices.Contains(ends, ids[len(ids)-1]) {
		return ids
	}
	if declared, _ := tok.Encode(tok.Template().Tokens["eos_token"]); len(declared) == 1 && slices.Contains(ends, declared[0]) {
		return append(ids, declared[0])
	}
	return append(ids, ends[0])
}

func countFrom(first, n int) []bool {
	return append(make([]bool, first, n), slices.Repeat([]bool{true}, n-first)...)
}
