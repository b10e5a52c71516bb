package tokenizer

import (
	"encoding/json"
	"math"
	"strconv"
	"strings"

	"github.com/pkg/errors"
)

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

// oneOrMany is a list that may be written as its only element.
type oneOrMany[T any] []T

func (l *oneOrMany[T]) UnmarshalJSON(data []byte) error {
	if data[0] == '[' || string(data) == "null" {
		return json.Unmarshal(data, (*[]T)(l))
	}
	*l = make([]T, 1)
	return json.Unmarshal(data, &(*l)[0])
}

// tokenName is a token's text, written alone or as an added token. A null leaves what an earlier file said.
type tokenName string

func (n *tokenName) UnmarshalJSON(data []byte) error {
	if data[0] != '{' {
		return json.Unmarshal(data, (*string)(n))
	}
	var token addedJSON
	err := json.Unmarshal(data, &token)
	*n = tokenName(token.Content)
	return err
}

// namedText is a chat template. One without a name is the default.
type namedText struct {
	Name     string `json:"name"`
	Template string `json:"template"`
}

func (t *namedText) UnmarshalJSON(data []byte) error {
	if data[0] != '{' {
		t.Name = "default"
		return json.Unmarshal(data, &t.Template)
	}
	type fields namedText
	return json.Unmarshal(data, (*fields)(t))
}

// mergeJSON is a pair of tokens or, in older files, "left right".
type mergeJSON [2]string

func (m *mergeJSON) UnmarshalJSON(data []byte) error {
	var parts oneOrMany[string]
	err := parts.UnmarshalJSON(data)
	if len(parts) == 1 {
		parts = strings.SplitN(parts[0], " ", 2)
	}
	if err != nil || len(parts) != 2 {
		return errors.Errorf("the merge %.40s is not two tokens", data)
	}
	*m = mergeJSON(parts)
	return nil
}
