package tokenizer

import (
	"bytes"
	"math"
	"strconv"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/pkg/errors"
)

func decodeJSON[T any](name string, text []byte, v *T) error {
	err := json.Unmarshal(text, v, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	if syntax := new(jsontext.SyntacticError); errors.As(err, &syntax) {
		line := 1 + bytes.Count(text[:syntax.ByteOffset], []byte("\n"))
		return errors.Wrapf(syntax.Err, "%s is not valid JSON at line %d", name, line)
	}
	if bad := new(json.SemanticError); errors.As(err, &bad) && bad.Err != nil {
		return errors.Wrapf(bad.Err, "%s at %.80q", name, bad.JSONPointer)
	}
	return errors.Wrap(err, name)
}

// idJSON is a token id. Some tools write every number as a float.
type idJSON int

func (id *idJSON) UnmarshalJSON(data []byte) error {
	f, err := strconv.ParseFloat(string(data), 64)
	if string(data) == "null" {
		f, err = noToken, nil
	}
	if err != nil || f != math.Trunc(f) || math.Abs(f) > math.MaxInt32 {
		return errors.Errorf("%.40q is not a token id", data)
	}
	*id = idJSON(f)
	return nil
}

// oneOrMany is a short list that may be written as its only element.
type oneOrMany[T any] []T

func (l *oneOrMany[T]) UnmarshalJSONFrom(in *jsontext.Decoder) error {
	*l = nil
	add := func() error {
		if len(*l) == maxListed {
			return errors.Errorf("there are more entries than the limit of %d", maxListed)
		}
		var element T
		err := json.UnmarshalDecode(in, &element)
		*l = append(*l, element)
		return err
	}
	switch in.PeekKind() {
	case 'n':
		return in.SkipValue()
	case '[':
		return within(in, ']', add)
	}
	return add()
}

// once is a large value, whose key may not be repeated: each time would cost its memory again.
type once[T any] struct {
	value T
	seen  bool
}

func (o *once[T]) UnmarshalJSONFrom(in *jsontext.Decoder) error {
	if o.seen {
		return errors.New("the key is there twice")
	}
	o.seen = true
	return json.UnmarshalDecode(in, &o.value)
}

// tokenName is a token's text, written alone or as an added token.
type tokenName string

func (n *tokenName) UnmarshalJSONFrom(in *jsontext.Decoder) error {
	switch in.PeekKind() {
	case 'n': // leaves what an earlier file said
		return in.SkipValue()
	case '{':
		var token addedJSON
		err := json.UnmarshalDecode(in, &token)
		*n = tokenName(token.Content)
		return err
	}
	return json.UnmarshalDecode(in, (*string)(n))
}

// namedText is a chat template. One without a name is the default.
type namedText struct {
	Name     string `json:"name"`
	Template string `json:"template"`
}

func (t *namedText) UnmarshalJSONFrom(in *jsontext.Decoder) error {
	if in.PeekKind() != '{' {
		t.Name = "default"
		return json.UnmarshalDecode(in, &t.Template)
	}
	type fields namedText
	return json.UnmarshalDecode(in, (*fields)(t))
}

// within enters an object or a list, and calls read until it ends.
func within(in *jsontext.Decoder, end jsontext.Kind, read func() error) error {
	_, err := in.ReadToken()
	for err == nil && in.PeekKind() != end {
		err = read()
	}
	if err == nil {
		_, err = in.ReadToken()
	}
	return err
}

func readString(in *jsontext.Decoder) (string, error) {
	token, err := in.ReadToken()
	if err != nil {
		return "", err
	}
	if token.Kind() != '"' {
		return "", errors.Errorf("%.40q is not a string", token.String())
	}
	return token.String(), nil
}
