package moe_test

import (
	"encoding/binary"
	"io"
	"testing"
	"testing/iotest"

	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe"
)

func TestEachMatrixOfAStackIsTransposedHoweverItIsRead(t *testing.T) {
	stack, _ := moe.NewMatrix(4, 3, []float32{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12})
	m, err := stack.TransposeEach(2)
	if err != nil || m.Rows != 6 || m.Cols != 2 {
		t.Fatalf("got %d×%d and %v", m.Rows, m.Cols, err)
	}
	want, _ := binary.Append(nil, binary.LittleEndian, []float32{1, 4, 2, 5, 3, 6, 7, 10, 8, 11, 9, 12})
	if err := iotest.TestReader(io.NewSectionReader(m.Data, 0, int64(m.Size())), want); err != nil {
		t.Error(err)
	}
	_, err = stack.TransposeEach(3)
	reference.Refused(t, err, "4 rows", "3 equal")
}
