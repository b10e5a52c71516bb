package tokenizer

import (
	"github.com/go-json-experiment/json/jsontext"
	"github.com/pkg/errors"
)

// The vocabulary and the merges are nearly all of tokenizer.json. They are read token by token, into the
// form in which they are used.

// vocabJSON holds tokens by id.
type vocabJSON []string

func (v *vocabJSON) UnmarshalJSONFrom(in *jsontext.Decoder) error {
	if kind := in.PeekKind(); kind == '[' {
		return errors.Wrap(ErrUnsupported, "a Unigram vocabulary") // older files do not name their model
	} else if kind != '{' {
		return in.SkipValue()
	}
	return within(in, '}', func() error {
		token, err := readString(in)
		if err != nil {
			return err
		}
		number, err := in.ReadValue()
		if err != nil {
			return err
		}
		var id idJSON
		if err := id.UnmarshalJSON(number); err != nil {
			return err
		}
		if in.PeekKind() == jsontext.KindInvalid { // as when the file ends within the id
			return in.SkipValue()
		}
		return v.set(int(id), token)
	})
}

func (v *vocabJSON) set(id int, token string) error {
	if err := grow((*[]string)(v), id, token); err != nil {
		return err
	}
	if other := (*v)[id]; other != "" && other != token {
		return errors.Errorf("tokens %.40q and %.40q both have id %d", other, token, id)
	}
	(*v)[id] = token
	return nil
}

// grow makes room for a token.
func grow(tokens *[]string, id int, token string) error {
	if id < 0 || id >= maxTokens {
		return errors.Errorf("token %.40q has id %d, outside the limits of 0 to %d", token, id, maxTokens-1)
	}
	if id >= len(*tokens) {
		*tokens = append(*tokens, make([]string, id+1-len(*tokens))...)
	}
	return nil
}

// mergesJSON is a list of pairs or, in older files, of "left right".
type mergesJSON [][2]string

func (m *mergesJSON) UnmarshalJSONFrom(in *jsontext.Decoder) error {
	switch in.PeekKind() {
	case 'n', jsontext.KindInvalid:
		return in.SkipValue()
	case '[':
	default:
		return errors.New("the merges are not a list")
	}
	*m = make(mergesJSON, 0, min(len(in.UnreadBuffer())/len(`"a b",`), maxMerges)) // growing would leave four times as much garbage
	return within(in, ']', func() error {
		if len(*m) == maxMerges {
			return errors.Errorf("there are more merges than the limit of %d", maxMerges)
		}
		merge, err := readMerge(in, len(*m))
		*m = append(*m, merge)
		return err
	})
}

func readMerge(in *jsontext.Decoder, rank int) (merge [2]string, err error) {
	if in.PeekKind() != '[' {
		line, err := readString(in)
		if err != nil {
			return merge, err
		}
		return splitMerge(line, rank)
	}
	n := 0
	err = within(in, ']', func() (err error) {
		merge[n%2], err = readString(in)
		n++
		return err
	})
	if err == nil && n != 2 {
		err = errors.Errorf("merge %d is not two tokens", rank)
	}
	return merge, err
}
