package chat

import (
	"context"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/sluice/sluice/examples/llm/chat/internal/reply"
)

// Example returns a whole conversation for fine-tuning, and says which of its ids the assistant would
// generate: the reasoning that the template keeps, content, tool calls and the token that ends a turn.
//
// To find the replies it renders the conversation once more with a label at the end of each text, and
// for each reply only the messages just before it, to see how the template opens it. So its cost is linear.
func (t *Template) Example(ctx context.Context, r Request) (ids []int, counted []bool, err error) {
	if r, err = t.prepare(r); err != nil {
		return nil, nil, err
	}
	e := example{Template: t, mode: mode{textArguments: !t.takesObjects}, request: r}
	if ids, err = t.encode(ctx, r, e.mode); err != nil {
		return nil, nil, err
	}
	e.decoded = t.decode(ids)
	if err := e.locate(ctx); err != nil {
		return nil, nil, err
	}
	counted = make([]bool, len(ids))
	for i, m := range r.Messages {
		if m.Role != Assistant {
			continue
		}
		from, err := e.replyStart(ctx, i)
		if err != nil {
			return nil, nil, err
		}
		to, ended := e.replyEnd(i, from)
		if !ended && i == len(r.Messages)-1 && len(t.turnEnd) > 0 { // GLM ends a turn only by opening the next
			ids, counted, to = append(ids, t.lastEnd(m)), append(counted, false), len(ids)+1
		}
		for j := from; j < to; j++ {
			counted[j] = true
		}
	}
	return ids, counted, nil
}

var errRewritten = invalidf("the chat template rewrites the messages, so that the replies cannot be found")

func (t *Template) lastEnd(m Message) int {
	if ids, _ := t.tok.Encode("<|observation|>"); len(m.ToolCalls) > 0 && len(ids) == 1 {
		return ids[0]
	}
	return t.turnEnd[0]
}

// decoded is the text of some ids, marked as for package reply.
type decoded struct {
	ids  []int
	text string
	ends []int // where each id's text ends; an id that completes no character ends with the next that does
}

func (t *Template) decode(ids []int) decoded {
	var text strings.Builder
	ends, done := make([]int, len(ids)), 0
	d := t.tok.NewDecoder(nil)
	for i, id := range ids {
		piece := t.mark(d, id)
		for text.WriteString(piece); done <= i && (piece != "" || i == len(ids)-1); done++ {
			ends[done] = text.Len()
		}
	}
	return decoded{ids, text.String(), ends}
}

// before counts the ids that end at or before an offset.
func (d *decoded) before(offset int) int {
	n, _ := slices.BinarySearch(d.ends, offset+1)
	return n
}

type example struct {
	*Template
	mode
	decoded
	request  Request
	labelled []Message
	fence    string      // opens each label, and is nowhere in the text
	position map[int]int // where the label of each text stood, if it was written
}

// The labels of the content and the reasoning of message i.
func contentLabel(i int) int   { return 2 * i }
func reasoningLabel(i int) int { return 2*i + 1 }

func (e *example) label(n int) string { return e.fence + "x" + strconv.Itoa(n) + "x" }

// locate finds where the template writes the end of each text.
func (e *example) locate(ctx context.Context) error {
	for e.fence = "90210"; strings.Contains(e.text, e.fence); {
		e.fence += e.fence + "1"
	}
	label := func(text string, n int) string {
		end := len(strings.TrimRightFunc(text, unicode.IsSpace))
		return text[:end] + e.label(n) + text[end:]
	}
	r := e.request
	r.Messages = slices.Clone(r.Messages)
	e.labelled = r.Messages
	for i := range r.Messages {
		m := &r.Messages[i]
		if m.Role == User || m.Role == Tool || strings.TrimSpace(m.Content) != "" {
			m.Content = label(m.Content, contentLabel(i))
		}
		if strings.TrimSpace(m.Reasoning) != "" {
			m.Reasoning = label(m.Reasoning, reasoningLabel(i))
		}
	}
	ids, err := e.encode(ctx, r, e.mode)
	if err != nil {
		return err
	}
	var text string
	if text, e.position = e.unlabel(e.markIDs(ids)); text != e.text {
		return errRewritten
	}
	return nil
}

var labelNumber = regexp.MustCompile(`^(\d+)x`)

// unlabel removes the labels from a text, and returns where each stood last.
func (e *example) unlabel(labelled string) (string, map[int]int) {
	var text strings.Builder
	position := map[int]int{}
	for part := range strings.SplitSeq(labelled, e.fence+"x") {
		if found := labelNumber.FindStringSubmatch(part); found != nil {
			n, _ := strconv.Atoi(found[1])
			position[n], part = text.Len(), part[len(found[0]):]
		}
		text.WriteString(part)
	}
	return text.String(), position
}

// replyStart returns the first id of message i that would not be in its prompt.
func (e *example) replyStart(ctx context.Context, i int) (int, error) {
	messages := e.request.Messages
	first, last := i, -1 // of the messages since the reply before, the first, and the one that is written last
	for ; first > 0 && messages[first-1].Role != Assistant; first-- {
		if at, ok := e.position[contentLabel(first-1)]; ok && (last < 0 || at > e.position[contentLabel(last)]) {
			last = first - 1
		}
	}
	if last < 0 {
		return 0, invalidf("a reply to learn from must follow a message of another role")
	}
	window := e.request
	window.Messages = slices.Concat(messages[first:last], e.labelled[last:last+1], messages[last+1:i])
	if first > 0 {
		window.Messages = append([]Message{sampleQuestion, messages[first-1]}, window.Messages...)
		window.Tools = window.Tools[:min(len(window.Tools), 1)]
	}
	ids, err := e.encode(ctx, window, mode{open: true, textArguments: e.textArguments})
	if err != nil {
		return 0, err
	}
	prompt, at := e.decode(ids), e.position[contentLabel(last)]
	label := e.label(contentLabel(last))
	done := strings.LastIndex(prompt.text, label) + len(label)
	if done < len(label) {
		return 0, errRewritten
	}
	for _, end := range prompt.ends[prompt.before(done):] { // as many of its ids as the conversation has too
		if !strings.HasPrefix(e.text[at:], prompt.text[done:end]) {
			break
		}
		at, done = at+end-done, end
	}
	_, kept := e.position[reasoningLabel(i)]
	if !kept && (messages[i].Reasoning != "" || done < len(prompt.text)) {
		at = len(e.text) - len(withoutEmptyReasoning(e.text[at:], e.format))
	}
	return e.before(at), nil
}

// withoutEmptyReasoning skips what a template writes in place of reasoning that it has dropped.
func withoutEmptyReasoning(text string, f *reply.Format) string {
	rest := strings.TrimLeft(strings.TrimPrefix(strings.TrimLeft(text, "\n"), f.Think.Open), "\n")
	if rest, ok := strings.CutPrefix(rest, f.Think.Close); ok && f.Think.Close != "" {
		return strings.TrimPrefix(rest, f.Padding.BeforeContent)
	}
	return text
}

// replyEnd returns the id after the token that ends message i. If there is none before the next
// message, it returns the id after the content.
func (e *example) replyEnd(i, from int) (to int, ended bool) {
	limit := len(e.ids)
	for j := i + 1; j < len(e.request.Messages) && e.request.Messages[j].Role != Assistant; j++ {
		if at, ok := e.position[contentLabel(j)]; ok && e.before(at) >= from {
			limit = min(limit, e.before(at))
		}
	}
	if n := slices.IndexFunc(e.ids[from:limit], func(id int) bool { return slices.Contains(e.Template.ends, id) }); n >= 0 {
		return from + n + 1, true
	}
	if at, ok := e.position[contentLabel(i)]; ok {
		return e.before(at-1) + 1, false
	}
	return from, false
}
