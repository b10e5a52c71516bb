package tokenizer

import (
	"encoding/base64"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/textfile"
)

// tiktokenFile is what Kimi has in place of tokenizer.json: a line for each token, with its bytes in
// base64 and its id, which is also its rank. The pattern is in the Python class that the configuration names.
const tiktokenFile, kimiClass = "tiktoken.model", "TikTokenTokenizer"

func readTiktoken(dir, class string) (*spec, error) {
	if class != kimiClass {
		return nil, errors.Wrapf(ErrUnsupported, "%s with tokenizer_class %.40q", tiktokenFile, class)
	}
	text, err := textfile.Read(filepath.Join(dir, tiktokenFile), maxTokenizerBytes)
	if err != nil {
		return nil, err
	}
	s := &spec{rankedByID: true}
	for line := range strings.Lines(strings.TrimSpace(string(text))) {
		id := len(s.tokens)
		encoded, rank, _ := strings.Cut(strings.TrimSpace(line), " ")
		token, err := base64.StdEncoding.DecodeString(encoded)
		if err != nil || rank != strconv.Itoa(id) || id == maxTokens {
			return nil, errors.Errorf("%s: line %d, %.40q, is not a token in base64 and the id %d, below %d", tiktokenFile, id+1, line, id, maxTokens)
		}
		s.tokens = append(s.tokens, string(appendSpelled(nil, string(token))))
	}
	if len(s.tokens) == 0 {
		return nil, errors.Errorf("%s is empty", tiktokenFile)
	}
	return s, s.addScheme(kimiScheme)
}
