package reply

import "strings"

// A scanner hands text to the current state until it meets one of that state's markers. It holds
// back only what may be the start of one, so its cost is linear.
type scanner struct {
	state
	pending string
}

type state struct {
	skip  string       // dropped, as far as the text starts with it
	text  func(string) // takes what is no marker
	exits []exit
	end   func() // if not nil, is called when the reply ends in this state
}

type exit struct {
	marker string
	take   func(marker string)
}

// exitAt adds an exit at marker, unless that is empty. It takes along as much of padding as stands before it.
func (s *state) exitAt(padding, marker string, take func(marker string)) {
	for i := 0; i <= len(padding) && marker != ""; i++ {
		s.exits = append(s.exits, exit{padding[i:] + marker, take})
	}
}

// unread puts text back, for the next state.
func (s *scanner) unread(text string) { s.pending = text + s.pending }

func (s *scanner) scan(text string, last bool) {
	for s.pending += text; s.pending != ""; {
		if s.skip != "" && s.skip[0] == s.pending[0] {
			s.skip, s.pending = s.skip[1:], s.pending[1:]
			continue
		}
		s.skip = ""
		at, found := s.next(last)
		switch text := s.pending[:at]; {
		case at > 0:
			s.pending = s.pending[at:]
			s.text(text)
		case found == nil:
			return
		default:
			s.pending = s.pending[len(found.marker):]
			found.take(found.marker)
		}
	}
	if last && s.end != nil {
		s.end()
		s.end = nil
	}
}

// next returns where the first marker starts, or may start when more text has come, or else the length of the text.
func (s *scanner) next(last bool) (at int, found *exit) {
	for at = range len(s.pending) {
		rest := s.pending[at:]
		for i, e := range s.exits {
			if strings.HasPrefix(rest, e.marker) {
				return at, &s.exits[i]
			}
			if !last && strings.HasPrefix(e.marker, rest) {
				return at, nil
			}
		}
	}
	return len(s.pending), nil
}
