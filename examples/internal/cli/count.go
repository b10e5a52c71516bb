package cli

import (
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/pkg/errors"
)

// A Count is the value of a flag that counts tokens.
type Count int

func (c *Count) String() string { return strconv.Itoa(int(*c)) }

// Set parses text with [ParseCount].
func (c *Count) Set(text string) error {
	n, err := ParseCount(text)
	*c = Count(n)
	return err
}

var (
	countPattern = regexp.MustCompile(`^([-+]?\d+|[1-9]\d{0,2}(?:[,_]\d{3})+)([km]?)$`)
	countUnits   = map[string]int{"": 1, "k": 1 << 10, "m": 1 << 20} // as in "a context of 32k"
)

// ParseCount reads 8192, 8,192 and 8k alike, in any case and with any spaces.
func ParseCount(text string) (int, error) {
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
