package cli

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"unicode"

	"github.com/dustin/go-humanize"
	"github.com/pkg/errors"

	"github.com/sluice/sluice/ops"
)

// A Budget is the value of a memory flag.
type Budget struct {
	kind  budgetKind
	bytes int
	share float64
	bare  bool // bytes were given with no unit
}

type budgetKind int

const (
	automatic budgetKind = iota
	fixed
	share // of all experts' bytes
)

// Set parses a size as people type it, in any case and with any spaces.
func (b *Budget) Set(text string) error {
	text = strings.ToLower(strings.Join(strings.Fields(text), ""))
	if text == "auto" {
		*b = Budget{}
		return nil
	}
	if strings.Contains(text, ",") { // 1,500 is one and a half to many
		return errors.New("a comma is ambiguous: write 1.5GB or 1500MB")
	}
	if number, ok := strings.CutSuffix(text, "%"); ok {
		percent, err := strconv.ParseFloat(number, 64)
		if err != nil || !(percent >= 0 && percent <= 100) {
			return errors.New("want a share from 0% to 100%")
		}
		*b = Budget{kind: share, share: percent / 100}
		return nil
	}
	if number, err := strconv.ParseFloat(text, 64); err == nil && strings.Contains(text, ".") {
		return errors.Errorf("a fraction needs a unit: write %gGB, or a share such as 25%%", number)
	}
	bytes, err := humanize.ParseBytes(text)
	if err != nil || bytes > math.MaxInt {
		return errors.New("want auto, a size such as 512MiB or 4GB, or a share such as 25%")
	}
	*b = Budget{kind: fixed, bytes: int(bytes), bare: !strings.ContainsFunc(text, unicode.IsLetter)}
	return nil
}

func (b *Budget) String() string {
	switch b.kind {
	case fixed:
		return Size(b.bytes)
	case share:
		return strconv.FormatFloat(100*b.share, 'g', 6, 64) + "%"
	default:
		return "auto"
	}
}

// check refuses a bare number that is too small to be meant as bytes.
func (b *Budget) check(flag string, expertBytes int) error {
	if !b.bare || b.bytes == 0 || b.bytes >= expertBytes {
		return nil
	}
	meant := fmt.Sprintf("%dMB", b.bytes)
	if b.bytes <= 100 {
		meant = fmt.Sprintf("%d%% or %[1]dGB", b.bytes)
	}
	return errors.Errorf("%s %d is ambiguous, as one expert takes %s: give a unit, as in %s", flag, b.bytes, Size(expertBytes), meant)
}

// options returns the runtime option, if any, that sets the budget.
func (b *Budget) options(ofBytes func(int) ops.Option, ofShare func(float64) ops.Option) []ops.Option {
	switch b.kind {
	case fixed:
		return []ops.Option{ofBytes(b.bytes)}
	case share:
		return []ops.Option{ofShare(b.share)}
	default:
		return nil
	}
}

// ParseSize reads a size that has a unit, as [Budget.Set] does. It returns 0 for auto.
func ParseSize(text string) (bytes int, err error) {
	var b Budget
	if err = b.Set(text); err == nil && (b.kind == share || b.bare) {
		err = errors.New("want auto, or a size such as 512MiB or 4GB")
	}
	return b.bytes, err
}

// Size spells a number of bytes for people.
func Size(bytes int) string { return humanize.IBytes(uint64(max(bytes, 0))) }
