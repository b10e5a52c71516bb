package main

import (
	"cmp"
	"encoding/csv"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/pkg/errors"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/sluice/sluice/internal/sys/disk"
)

const curveFile = "curve.csv"

var curveColumns = []string{"step", "epoch", "counted_tokens", "rate", "loss", "held_out_loss"}

// A curve has a point for each step. NaN stands for a figure that was not measured.
type curve []point

type point struct {
	step, epoch, counted int
	rate, loss, heldOut  float64
}

// at returns the point of the latest step, which it adds if need be.
func (c *curve) at(step int) *point {
	if len(*c) == 0 || (*c)[len(*c)-1].step != step {
		*c = append(*c, point{step: step, rate: math.NaN(), loss: math.NaN(), heldOut: math.NaN()})
	}
	return &(*c)[len(*c)-1]
}

func (c curve) write(dir string) error {
	spell := func(x float64) string {
		if math.IsNaN(x) {
			return ""
		}
		return strconv.FormatFloat(x, 'g', 7, 64)
	}
	rows := [][]string{curveColumns}
	for _, p := range c {
		rows = append(rows, []string{strconv.Itoa(p.step), strconv.Itoa(p.epoch), strconv.Itoa(p.counted), spell(p.rate), spell(p.loss), spell(p.heldOut)})
	}
	return errors.Wrap(disk.Replace(filepath.Join(dir, curveFile), func(w io.Writer) error { return csv.NewWriter(w).WriteAll(rows) }), "saving the curve")
}

// readCurve returns the points up to a step. It refuses a file that it could not write again as it is.
func readCurve(dir string, last int) (c curve, err error) {
	path := filepath.Join(dir, curveFile)
	f, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, errors.WithStack(err)
	}
	defer f.Close()
	rows, err := csv.NewReader(transform.NewReader(f, unicode.BOMOverride(transform.Nop))).ReadAll()
	if err == nil && (len(rows) == 0 || !slices.Equal(rows[0], curveColumns)) {
		err = errors.New("it has other columns")
	}
	number := func(text string) float64 {
		x, bad := strconv.ParseFloat(cmp.Or(text, "NaN"), 64)
		err = cmp.Or(err, bad)
		return x
	}
	for i := 1; i < len(rows) && err == nil; i++ {
		r := rows[i]
		if p := (point{int(number(r[0])), int(number(r[1])), int(number(r[2])), number(r[3]), number(r[4]), number(r[5])}); p.step <= last {
			c = append(c, p)
		}
	}
	return c, errors.Wrapf(err, "%s has been changed, so move it away", path)
}
