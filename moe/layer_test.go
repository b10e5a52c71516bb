package moe_test

import (
	"bytes"
	"testing"

	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe"
)

func TestAnExpertHasOnlyThePartsThatItsFormCallsFor(t *testing.T) {
	const hidden, width = 256, 192
	for ffn, want := range map[moe.FFN][moe.Parts]int{
		{Gate: moe.F16, Up: moe.Q8_0, Down: moe.F32}:                      {width * 512, width * 272, hidden * 768},
		{Gate: moe.F8_APART, Up: moe.MXFP4_APART, Down: moe.NVFP4_APART}:  {width * 256, width * 128, hidden * 108, 0, 0, 0, 16, width * 8, 4},
		{Gate: moe.F8_APART, Up: moe.F8_APART, Plain: true, Biased: true}: {0, width * 256, hidden * 768, 0, width * 4, hidden * 4, 0, 16, 0},
	} {
		var got [moe.Parts]int
		ffn.Width = width
		for part := range moe.Parts {
			got[part] = ffn.Size(hidden, part)
		}
		if got != want {
			t.Errorf("%+v has parts of %v bytes, want %v", ffn, got, want)
		}
	}
}

func TestOnlyRoutedExpertsMayKeepTheirScalesApart(t *testing.T) {
	ffn := moe.FFN{Width: 128, Down: moe.F8_APART}
	l := moe.Layer{Hidden: 128, Experts: 2, FFN: ffn, Source: packed{}, Router: moe.Router{TopK: 1}}
	if err := l.Validate(); err != nil {
		t.Fatal(err)
	}
	l.Router.Weight = moe.Matrix{Type: moe.MXFP4_APART, Rows: 2, Cols: 128, Data: bytes.NewReader(nil)}
	reference.Refused(t, l.Validate(), "router", "only routed experts", "MXFP4_APART", "use MXFP4")
	l.Shared = &moe.Shared{FFN: ffn, Source: packed{}}
	reference.Refused(t, l.Validate(), "shared expert: down", "only routed experts", "use F8_BLOCK")
}
