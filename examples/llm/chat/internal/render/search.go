package render

import (
	"regexp"
	"strings"
)

// A Search is a string that a template looks for in a text, or compares a whole text with.
type Search struct {
	Text  string
	Whole bool
}

// Finds reports whether the search would succeed in text.
func (s Search) Finds(text string) bool {
	if s.Whole {
		return strings.Trim(text, spaces) == s.Text
	}
	return strings.Contains(text, s.Text)
}

// searchPattern matches each string literal, and what makes it a search on either side.
var searchPattern = regexp.MustCompile(`(?s)((?:with|split|replace|strip|trim|find|count)\s*\(+|[=!]=)?\s*(` + stringPattern + `)(\s*(?:(?:not\s+)?in\b|[=!]=))?`)

// Searches returns those that a template spells out.
func Searches(source string) (all []Search) {
	for _, tag := range tagPattern.FindAllString(source, -1) {
		for _, match := range searchPattern.FindAllStringSubmatch(tag, -1) {
			if use, literal := match[1]+match[3], match[2]; use != "" {
				all = append(all, Search{unescape(literal[1 : len(literal)-1]), strings.HasSuffix(use, "=")})
			}
		}
	}
	return all
}
