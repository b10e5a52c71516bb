package cpu

//go:generate go run -C gen . -pkg cpu -out ../assembly_amd64.s -stubs ../assembly_amd64.go -tables ../tables_amd64.go

import (
	"unsafe"

	"golang.org/x/sys/cpu"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel/arithmetic"
)

// available returns the routines that this processor can run, fastest first.
func available() []routines {
	var sets []routines
	x := &cpu.X86
	if x.HasAVX2 && x.HasFMA { // every such processor has F16C too
		if x.HasAVX512F && x.HasAVX512VL && x.HasAVX512DQ && x.HasAVX512VNNI && x.HasBMI2 {
			if x.HasAVX512BW && x.HasAVX512VBMI && x.HasAVX512GFNI {
				sets = append(sets, vbmi)
			}
			sets = append(sets, &avx512)
		}
		sets = append(sets, &avx2)
	}
	return append(sets, plain{})
}

// vbmi is avx512, but for the streams that permute bytes.
var vbmi = func() *vector {
	v := avx512
	v.name = "VBMI"
	for t, f := range vbmiStreams {
		v.formats[t].stream, v.formats[t].arrange = f.stream, f.arrange
	}
	return &v
}()

// A vector is the routines in assembly, for one instruction set. Its methods cut their work into
// the shapes that there are kernels for, and check the bounds that the kernels do not.
type vector struct {
	name                  string
	lanes                 int        // of float32 in a register
	passRows              int        // how many of a panel's rows the tokens go past at a time
	dotsByFour, dotsByOne []dotsFunc // for 1, 2, … tokens, by how many weight rows make a tile
	mixes                 []mixFunc  // for 1, 2, … rows
	recurrence            recurFunc
	formats               [quant.Limit]format // by weight type
}

// A format is the kernels for one weight type, which may have none. As in all kernels, strides are in bytes.
// Only a type that keeps its scales apart reads scales, in which w starts at row top.
type format struct {
	decode func(dst *float32, w *byte, groups int, scales *byte)

	// For floats of 16 bits: one token by tiles of four rows, whose length is a multiple of 16.
	dots dotsFunc

	// For quantised types: all three, or none.
	stream  func(out *float32, x *int8, xStride int, w *byte, wStride, rows, apart, groups int, scales *byte, scalesStride, top int)
	unpack  func(panel, w *byte, stride, rows, groups int, scales *byte, scalesStride, top int)
	product func(sums *float32, x *int8, tokens int, panel *byte, groups int, ahead uintptr, lines int)

	// If the stream wants the activations in an order of its own.
	arrange func(dst, x *int8, xStride, spans int)
}

type (
	dotsFunc  func(out *float32, outStride int, x *float32, xStride int, w *byte, wStride, tiles, n, ahead, pace int)
	mixFunc   func(out *float32, outStride int, keep float32, a *float32, down, across int, b *float32, bStride, depth, n, ahead int)
	recurFunc func(state *float32, stride, rows, n int, keep float32, key, query, next, delta, out, recalled *float32)
)

func (v *vector) String() string { return v.name }

// start returns the address of x, having checked that it holds n > 0 elements.
func start[T any](x []T, n int) *T {
	_ = x[n-1]
	return &x[0]
}

func (g grid) start() *float32 { return start(g.data, (g.rows-1)*g.stride+g.cols) }

func (s *span) start() *int8 { return &s.values[0][0][0][0] }

// table returns m's scales, having checked that they reach its last row, and how far apart those of lines
// and of spans lie. All are zero for a type that has no table.
func (m matrix) table() (scales []byte, stride, spanStride int) {
	if !quant.Apart(m.kind) {
		return nil, 0, 0
	}
	return m.scales[:quant.ScalesSize(m.kind, m.top+m.rows, m.cols)], quant.ScalesSize(m.kind, 1, m.cols), quant.ScaleOffset(m.kind, m.cols, 0, spanValues)
}

func (v *vector) decode(t quant.Type, dst []float32, src, scales []byte) {
	if n := len(dst) &^ (groupValues - 1); n > 0 && v.formats[t].decode != nil {
		size := quant.Size(t, n)
		v.formats[t].decode(&dst[0], start(src, size), n/groupValues, unsafe.SliceData(scales[:quant.ScalesSize(t, 1, n)]))
		dst, src = dst[n:], src[size:]
	}
	quant.DecodeWith(t, dst, src, scales)
}

func (v *vector) dotsInPlace(out, x grid, w matrix) int {
	kernel, rows := v.formats[w.kind].dots, w.rows&^3
	if kernel == nil || x.rows > 1 || rows == 0 || w.cols%16 != 0 {
		return 0
	}
	kernel(start(out.data, rows), 0, start(x.data, w.cols), 0, start(w.data, rows*w.stride), w.stride, rows/4, w.cols, 4*w.stride, 2*v.lanes)
	return rows
}

// cachedFloats is how many weights stay in the first-level cache while tokens go past them.
const cachedFloats = 4096

func (v *vector) dots(out, x, w grid) {
	tiled := w.rows &^ 3
	step := max(4, (cachedFloats/w.cols)&^3)
	for lo := 0; lo < tiled; lo += step {
		hi := min(lo+step, tiled)
		v.dotTiles(v.dotsByFour, (hi-lo)/4, out.colRange(lo, hi), x, w.rowRange(lo, hi))
	}
	if tiled < w.rows {
		v.dotTiles(v.dotsByOne, w.rows-tiled, out.colRange(tiled, w.rows), x, w.rowRange(tiled, w.rows))
	}
}

// dotTiles takes a few tokens at a time past w. Each few prefetch their share of the rows that
// follow, so that memory is busy throughout, and no line is asked for again and again.
func (v *vector) dotTiles(kernels []dotsFunc, tiles int, out, x, w grid) {
	parts := ceilDiv(x.rows, len(kernels))
	ahead, pace := 4*w.rows*w.stride, ceilDiv(4*v.lanes, parts)
	for lo := 0; parts > 0; parts-- {
		hi := lo + nextPart(x.rows-lo, parts, len(kernels))
		kernels[hi-lo-1](out.rowRange(lo, hi).start(), 4*out.stride, x.rowRange(lo, hi).corner(hi-lo, w.cols).start(), 4*x.stride,
			(*byte)(unsafe.Pointer(w.start())), 4*w.stride, tiles, w.cols, ahead, pace)
		lo, ahead = hi, ahead+pace*w.cols/v.lanes
	}
}

// nextPart returns the size of the next of the parts that are left. Only the last two fall short of
// most, and those are even, since a very small tile would waste the registers.
func nextPart(left, parts, most int) int {
	switch parts {
	case 1:
		return left
	case 2:
		return (left + 1) / 2
	}
	return most
}

func (v *vector) mix(out grid, keep float32, a factors, b grid) {
	_ = a.data[(out.rows-1)*a.down+(b.rows-1)*a.across]
	rows := b.corner(b.rows, out.cols).start()
	ahead := 4 * b.rows * b.stride // the first tile prefetches what the next call is likely to want
	for lo, parts := 0, ceilDiv(out.rows, len(v.mixes)); parts > 0; parts-- {
		hi := lo + nextPart(out.rows-lo, parts, len(v.mixes))
		v.mixes[hi-lo-1](out.rowRange(lo, hi).start(), 4*out.stride, keep,
			&a.data[lo*a.down], 4*a.down, 4*a.across, rows, 4*b.stride, b.rows, out.cols, ahead)
		lo, ahead = hi, 0
	}
}

func (v *vector) recur(state grid, s deltaStep) {
	rows, n := state.rows, state.cols
	v.recurrence(state.start(), 4*state.stride, rows, n, s.keep, start(s.key, rows), start(s.query, rows), start(s.next, rows),
		start(s.delta, n), start(s.out, n), start(s.recalled, n))
}

func (*vector) dot(a, b []float32) float32 { return dotFloats(&a[0], start(b, len(a)), len(a)) }

func (*vector) scaleBy(x []float32, factor float32) { scaleFloats(&x[0], len(x), factor) }

func (*vector) times(out, a, b []float32, factor float32) {
	timesFloats(&out[0], start(a, len(out)), start(b, len(out)), len(out), factor)
}

func (*vector) addProduct(out, a, b []float32) {
	addProductFloats(&out[0], start(a, len(out)), start(b, len(out)), len(out))
}

func (*vector) gate(out, a, x []float32, factor float32) {
	gateFloats(&out[0], start(a, len(out)), start(x, len(out)), len(out), factor)
}

func (*vector) largest(x []float32) float32 { return largestFloat(&x[0], len(x)) }

func (*vector) exps(x []float32, shift float32) float32 { return expFloats(&x[0], len(x), shift) }

func (v *vector) rounder() rounder { return v }

func (*vector) round(dst batch, token, col int, x []float32) {
	for len(x) > 0 {
		n := min(len(x), spanValues-col%spanValues)
		roundGroups(dst.spans[col/spanValues*dst.tokens+token].start(), col%spanValues/groupValues, &x[0], n/groupValues)
		col, x = col+n, x[n:]
	}
}

// streamedTokens is the most that go past the weights as they are. For more, unpacking them pays.
const streamedTokens = 2

func (v *vector) multiply(out grid, x batch, w matrix, p *panel) {
	f := &v.formats[w.kind]
	switch {
	case f.stream == nil:
		multiplyGroups(out, x, w, p, batch.gather)
	case x.tokens <= streamedTokens && f.copies(w.kind)*ceilDiv(w.cols, spanValues) <= copiedSpans:
		f.streamEach(out, x, w, p)
	default:
		for lo := 0; lo < w.rows; lo += panelRows {
			v.panels(out.colRange(lo, lo+panelRows), x, w.rowRange(lo, min(lo+panelRows, w.rows)), p)
		}
	}
}

// streamEach takes one token after another past the weights. An odd row in the middle may be computed twice.
func (f *format) streamEach(out grid, x batch, w matrix, p *panel) {
	spans, weights := x.spans[:ceilDiv(w.cols, spanValues)*x.tokens], start(w.data, w.rows*w.stride)
	scales, scalesStride, _ := w.table()
	for t := range x.tokens {
		own, stride := spans[t:], x.tokens
		switch {
		case f.arrange != nil:
			arranged := p.spans()[:len(spans)/x.tokens]
			f.arrange(arranged[0].start(), own[0].start(), stride*sizeOf[span](), len(arranged))
			own, stride = arranged, 1
		case quant.Wide(w.kind):
			own, stride = p.separate(own, stride), 2
		}
		f.stream(start(out.row(t), w.rows), own[0].start(), stride*sizeOf[span](),
			weights, w.stride, ceilDiv(w.rows, 2), w.rows/2, w.cols/groupValues, unsafe.SliceData(scales), scalesStride, w.top)
	}
}

// copies returns how many of each span of activations the type's stream needs made.
func (f *format) copies(t quant.Type) int {
	switch {
	case f.arrange != nil:
		return 1
	case quant.Wide(t):
		return 2
	}
	return 0
}

// copiedSpans fit where a panel has its sums.
const copiedSpans = int(unsafe.Sizeof(panel{}.sums) / unsafe.Sizeof(span{}))

func (p *panel) spans() *[copiedSpans]span {
	return (*[copiedSpans]span)(unsafe.Pointer(&p.sums))
}

// separate returns every stride-th span twice, as AVX2's streams of FP8 want them: first with its
// scales and the values in even places, and then with those in odd places. Beside each run of an even
// group lies the other run of the next.
func (p *panel) separate(spans []span, stride int) []span {
	const even = 0x00ff00ff00ff00ff
	words := func(s *span) *[4][2][2][2]uint64 { return (*[4][2][2][2]uint64)(unsafe.Pointer(&s.values)) }
	pairs := p.spans()[:2*ceilDiv(len(spans), stride)]
	for i := 0; i < len(pairs); i += 2 {
		from, evens, odds := &spans[i/2*stride], words(&pairs[i]), words(&pairs[i+1])
		for g := range uint(8) {
			for h := range uint(2) {
				run := &words(from)[g%4][h][g/4]
				evens[g/2][(g+h)%2][g%2] = [2]uint64{run[0] & even, run[1] & even}
				odds[g/2][(g+h)%2][g%2] = [2]uint64{run[0] &^ even, run[1] &^ even}
			}
			pairs[i].scales[g/2+g%2*4] = from.scales[g]
		}
	}
	return pairs
}

// gather copies a token's group g from where the assembly keeps it to room.
func (b batch) gather(token, g int, room *arithmetic.Rounded) *arithmetic.Rounded {
	s, g := &b.spans[g/8*b.tokens+token], g%8
	room.Scale = s.scales[g]
	for h := range room.Levels {
		room.Levels[h], room.Sums[h] = s.values[g%4][h][g/4], int32(s.runSums[h][g])
	}
	return room
}

// panels takes all tokens past up to panelRows rows, a span at a time. Meanwhile the kernel fetches
// as many of the bytes that follow the rows, since those are the next panels.
func (v *vector) panels(out grid, x batch, w matrix, p *panel) {
	clear(p.sums[:8*x.tokens*panelRows])
	f, spanBytes := &v.formats[w.kind], quant.Size(w.kind, spanValues)
	lines := ceilDiv(v.passRows*spanBytes/8, cacheLine) // what one pass over the tokens uses up
	next := uintptr(unsafe.Pointer(&w.data[0])) + uintptr(w.rows*w.stride)
	scales, scalesStride, spanStride := w.table()
	for i := 0; i*spanValues < w.cols; i++ {
		groups := min(spanValues, w.cols-i*spanValues) / groupValues
		f.unpack(&p.unpacked[0], &w.data[i*spanBytes], w.stride, w.rows, groups, unsafe.SliceData(scales[i*spanStride:]), scalesStride, w.top)
		f.product(&p.sums[0], x.spans[i*x.tokens].start(), x.tokens, &p.unpacked[0], groups,
			next+uintptr(i*panelRows*spanBytes), lines)
	}
	totalSums(out.start(), 4*out.stride, &p.sums[0], x.tokens)
}
