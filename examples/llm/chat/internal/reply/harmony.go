package reply

import (
	"regexp"
	"strings"
)

// recipientPattern matches the tool in a header such as "assistant<|channel|>commentary to=functions.f <|constrain|>json".
var recipientPattern = regexp.MustCompile(`\bto=(?:functions\.)?([^\s<]+)`)

// emptyHeader matches a header that was cut off before it said anything.
var emptyHeader = regexp.MustCompile(`^(?:<\|start\|>\w*)?(?:<\|channel\|>\w*)?$`)

// readHeader reads the start of one of gpt-oss's messages, of which a reply may have several.
func (p *Parser) readHeader() {
	mark := p.format.mark
	p.state = state{
		text: func(text string) { p.body.WriteString(text) },
		end: func() {
			if text := drain(&p.body); !emptyHeader.MatchString(unmark(text)) {
				p.say(text)
			}
		},
	}
	p.exitAt("", mark("<|message|>"), func(marker string) {
		header := drain(&p.body)
		_, channel, _ := strings.Cut(header, mark("<|channel|>"))
		p.readMessage(header+marker, channel)
		p.exitAt("", mark("<|end|>"), func(string) {
			if p.end != nil {
				p.end()
			}
			p.readHeader()
		})
	})
}

func (p *Parser) readMessage(header, channel string) {
	switch recipient := recipientPattern.FindStringSubmatch(unmark(header)); {
	case recipient != nil:
		p.held.WriteString(header)
		p.readCall("", func(body string) []Call {
			if !p.calls {
				return nil
			}
			return withJSON(recipient[1], body)
		}, nil)
	case strings.HasPrefix(channel, "analysis"):
		if p.thought {
			p.think("\n")
		}
		p.state = state{text: p.think}
	default:
		if p.spoke {
			p.held.WriteString("\n")
		}
		p.state = state{text: p.say}
	}
}
