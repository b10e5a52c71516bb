package tokenizer

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// marker matches what looks like a control token, such as <|im_end|> or [INST].
var marker = regexp.MustCompile(`<[^<>\s]*\pL[^<>\s]*>|\[[^\[\]\s]*\pL[^\[\]\s]*\]`)

// commonEnds end a text or a turn in any vocabulary that has them as added tokens. A model often
// declares only one of its end tokens, and a fine-tune only that of its base.
var commonEnds = []string{
	"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|return|>", "<|call|>",
	"<|end_of_turn|>", "<end_of_turn>", "<｜end▁of▁sentence｜>", "<eos>", "<turn|>", "<|tool_response>", "[EOS]", "[EOT]", "[e~[",
}

// decideRoles settles which tokens are control tokens, fillers and ends. Each format's reader records
// only what its files say, which converters and trainers often leave incomplete.
func (s *spec) decideRoles(ids map[string]int32) {
	s.findControls(ids)
	s.findFillers()
	s.findEnds()
}

// findControls adds the markers that the model gives a role or that its template writes, whatever
// their type. A template also holds ordinary text, such as "[i]": that is a token that merging builds.
func (s *spec) findControls(ids map[string]int32) {
	controls := slices.Concat(s.start, s.ends)
	for _, text := range s.template.Tokens {
		if id, ok := ids[text]; ok {
			controls = append(controls, int(id))
		}
	}
	written := map[string]bool{}
	for _, text := range marker.FindAllString(s.template.Source, -1) {
		written[text] = true
	}
	for text := range written {
		if id, ok := ids[text]; ok && !isMerged(text, ids) {
			controls = append(controls, int(id))
		}
	}
	added := map[int]*addedToken{}
	for i, a := range s.added {
		if added[a.id] = &s.added[i]; written[a.text] {
			controls = append(controls, a.id)
		}
	}
	var found []addedToken
	for _, id := range idSet(controls) {
		if a := added[id]; a != nil {
			a.special = a.special || strings.TrimSpace(a.text) != ""
		} else if id < len(s.tokens) && isMarker(s.tokens[id]) {
			found = append(found, addedToken{id: id, text: s.tokens[id], special: true})
			delete(s.fillers, id)
		}
	}
	s.added = append(s.added, found...)
}

func isMarker(token string) bool {
	_, isByte := fallbackByte(token)
	return !isByte && token != "" && marker.FindString(token) == token
}

// isMerged reports whether two tokens together spell this one.
func isMerged(token string, ids map[string]int32) bool {
	for cut := range token[:min(len(token), maxTokenBytes)] {
		_, left := ids[token[:cut]]
		if _, right := ids[token[cut:]]; left && right {
			return true
		}
	}
	return false
}

// findFillers adds the tokens that llama.cpp's converter makes up for the spare rows of an embedding,
// whatever their type. A folder has no token there.
func (s *spec) findFillers() {
	if s.fillers == nil {
		s.fillers = map[int]bool{}
	}
	for id, token := range s.tokens {
		if strings.HasPrefix(token, "[PAD") && token == "[PAD"+strconv.Itoa(id)+"]" {
			s.fillers[id] = true
		}
	}
	for _, a := range s.added {
		if a.special {
			delete(s.fillers, a.id)
		}
	}
	s.added = slices.DeleteFunc(s.added, func(a addedToken) bool { return s.fillers[a.id] })
}

func (s *spec) findEnds() {
	// GLM has no token that closes a turn: it ends one by opening the next.
	isGLM := slices.ContainsFunc(s.added, func(a addedToken) bool { return a.text == "<|observation|>" })
	for _, a := range s.added {
		if slices.Contains(commonEnds, a.text) ||
			a.special && a.text == "</s>" || // which is otherwise an HTML tag
			isGLM && (a.text == "<|user|>" || a.text == "<|observation|>") {
			s.ends = append(s.ends, a.id)
		}
	}
	s.ends = idSet(s.ends)
}

// idSet sorts ids, and drops repeats and the negative ones, which stand for none.
func idSet(ids []int) []int {
	slices.Sort(ids)
	return slices.DeleteFunc(slices.Compact(ids), func(id int) bool { return id < 0 })
}
