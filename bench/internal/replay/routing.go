// Package replay writes models whose greedy decoding routes as a recorded trace did.
//
// Random routing makes a cache look useless and a repeated token makes it look perfect, so speed is
// only worth measuring on real routing. A replay model is an ordinary Qwen3-MoE GGUF that has it
// without the real weights. Token t's embedding is one spike, in feature t, so tall that nothing the
// layers add matters beside it. Column t of each router holds the experts that the trace's token t
// chose, and the output head turns feature t into token t+1. From id 0, any engine therefore emits
// 1, 2, 3, … and after the trace's last token 0 again. All other weights are random.
//
// Such a model is for timing only. A router that is run a layer early is always right on it, which
// is not so on a trained model.
package replay

import (
	"io"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/trace"
)

// A Routing is the start of a trace.
type Routing struct {
	trace.Header
	ids []int32
}

// ReadRouting reads up to most tokens of a trace. It joins their sequences into one.
func ReadRouting(r io.Reader, most int) (Routing, error) {
	tokens, err := trace.NewReader(r)
	if err != nil {
		return Routing{}, err
	}
	routing := Routing{Header: tokens.Header}
	for range most {
		token, err := tokens.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return Routing{}, err
		}
		routing.ids = append(routing.ids, token.IDs...)
	}
	if routing.Tokens() == 0 {
		return Routing{}, errors.New("the trace has no tokens")
	}
	return routing, nil
}

// Tokens returns how many tokens there are.
func (r Routing) Tokens() int { return len(r.ids) / (r.Layers * r.TopK) }

// Chosen returns the experts that a token chose in a layer.
func (r Routing) Chosen(token, layer int) []int32 {
	return r.ids[(token*r.Layers+layer)*r.TopK:][:r.TopK]
}
