package main

import (
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/pkg/errors"
)

// A count is the value of a flag that counts tokens.
type count int

func (c *count) String() string { return strconv.Itoa(int(*c)) }

func (c *count) Set(text string) error {
	n, err := parseCount(text)
	*c = count(n)
	return err
}

var (
	countPattern = regexp.MustCompile(`^([-+]?\d+|[1-9]\d{0,2}(?:[,_]\d{3})+)([km]?)$`)
	countUnits   = map[string]int{"": 1, "k": 1 << 10, "m": 1 << 20} // as in "a context of 32k"
)

// parseCount reads 8192, 8,192 and 8k alike, in any case and with any spaces.
func parseCount(text string) (int, error) {
	parts := countPattern.FindStringSubmatch(strings.ToLower(strings.Join(strings.Fields(text), "")))
	if parts == nil {
		return 0, errors.New("want a whole number such as 8192 or 8k")
	}
	n, err := strconv.Atoi(strings.NewReplacer(",", "", "_", "").Replace(parts[1]))
	unit := countUnits[parts[2]]
	if err != nil || n > math.MaxInt/unit || n < math.MinInt/unit {
		return 0, errors.New("the number is too large")
	}
	return n * unit, nil
}
