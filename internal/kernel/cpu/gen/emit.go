package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	"encoding/binary"
	"fmt"
	"iter"
	"math"
	"strings"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// Operands are in Go's order, with the destination last. Strides are in bytes.

type (
	vec    = reg.VecVirtual
	scalar = reg.GPVirtual
)

var emitted = map[string]bool{}

// function emits a kernel unless there already is one of that name, and returns the name.
func function(name, signature, doc string, body func()) string {
	name = strings.ReplaceAll(name, "_", "")
	if !emitted[name] {
		emitted[name] = true
		TEXT(name, NOSPLIT, signature)
		Doc(name + " " + doc)
		Pragma("noescape")
		body()
		VZEROUPPER()
		RET()
	}
	return name
}

// arg returns an integer or pointer parameter in a new register.
func arg(name string) scalar {
	r := GP64()
	Load(Param(name), r)
	return r
}

// slot returns where a parameter lies, to be used in place.
func slot(name string) Mem {
	basic, err := Param(name).Resolve()
	if err != nil {
		panic(err)
	}
	return basic.Addr
}

// variable returns where one of package cpu's lies.
func variable(name string) Mem { return NewDataAddr(Symbol{Name: "·" + name}, 0) }

func at(base scalar) Mem { return Mem{Base: base} }

func clone(src Op) scalar {
	r := GP64()
	MOVQ(src, r)
	return r
}

func counter(n int) scalar { return clone(U32(n)) }

func advance(p scalar, bytes int) { ADDQ(U32(bytes), p) }

// local returns room on the stack that starts on a cache line.
func local(bytes int) Mem { return at(aligned(bytes, 64)) }

// aligned returns the address, a multiple of the given power of two, of room on the stack.
func aligned(bytes, multiple int) scalar {
	p := GP64()
	LEAQ(AllocLocal(bytes+multiple).Offset(multiple-1), p)
	if multiple <= 128 {
		ANDQ(I8(-multiple), p)
	} else {
		ANDQ(I32(-multiple), p)
	}
	return p
}

// allowLargeFrame has the kernel check for room on the stack, which those with small frames need not.
func allowLargeFrame() { Attributes(0) }

var labels int

func label(name string) string {
	labels++
	return fmt.Sprint(name, labels)
}

// while repeats body for as long as left is at least step, taking step from it each time.
func while(left scalar, step int, body func()) {
	top, end := label("loop"), label("end")
	CMPQ(left, U32(step))
	JL(LabelRef(end))
	Label(top)
	body()
	SUBQ(U32(step), left)
	CMPQ(left, U32(step))
	JGE(LabelRef(top))
	Label(end)
}

// repeat runs body n > 0 times, and leaves n zero.
func repeat(n Op, body func()) {
	top := label("loop")
	Label(top)
	body()
	DECQ(n)
	JNZ(LabelRef(top))
}

// ifAny runs body unless n is zero.
func ifAny(n scalar, body func()) {
	end := label("end")
	TESTQ(n, n)
	JZ(LabelRef(end))
	body()
	Label(end)
}

// inTurns emits body n times over, and interleaves the copies wherever they yield.
func inTurns(n int, body func(i int, yield func())) {
	var copies []func() (struct{}, bool)
	for i := range n {
		next, stop := iter.Pull(func(yield func(struct{}) bool) { body(i, func() { yield(struct{}{}) }) })
		defer stop()
		copies = append(copies, next)
	}
	for more := true; more; {
		for _, next := range copies {
			_, more = next()
		}
	}
}

var constants = map[string]Mem{}

// constant returns the address of the given bytes, a multiple of 32 of them.
func constant(data []byte) Mem {
	m, ok := constants[string(data)]
	if !ok {
		m = GLOBL(fmt.Sprint("constant", len(constants)), RODATA|NOPTR)
		for i := 0; i < len(data); i += 8 {
			DATA(i, U64(binary.LittleEndian.Uint64(data[i:])))
		}
		constants[string(data)] = m
	}
	return m
}

// pattern returns a constant of at least 32 bytes that repeats the given values.
func pattern[T uint8 | int8 | uint16 | uint32 | int32](values ...T) Mem {
	var data []byte
	for len(data) < 32 {
		data, _ = binary.Append(data, binary.LittleEndian, values)
	}
	return constant(data)
}

func float(f float32) Mem { return pattern(math.Float32bits(f)) }

// lanesOf returns a constant whose i-th 32-bit lane is f(i).
func lanesOf(f func(i int) int) Mem {
	var values []int32
	for i := range 8 {
		values = append(values, int32(f(i)))
	}
	return pattern(values...)
}

// bytesOf returns a constant whose i-th byte is the low one of f(i).
func bytesOf(f func(i int) int) Mem { return tabulated(32, f) }

func tabulated(bytes int, f func(i int) int) Mem {
	data := make([]byte, bytes)
	for i := range data {
		data[i] = byte(f(i))
	}
	return constant(data)
}

// byNibble is bytesOf with the same 16 bytes twice, as VPSHUFB wants them.
func byNibble(f func(i int) int) Mem { return bytesOf(func(i int) int { return f(i % 16) }) }

// hoist emits body, in which held returns a register that was loaded with a constant beforehand, or
// once fresh has no more registers, the constant itself. Since only body knows the constants, the loads
// come after it, and a jump runs them first.
func hoist(fresh func() Op, body func(held func(Mem) Op)) {
	loads, start, end := label("constants"), label("start"), label("end")
	var wanted []Mem
	registers := map[Mem]Op{}
	JMP(LabelRef(loads))
	Label(start)
	body(func(m Mem) Op {
		if registers[m] == nil {
			r := fresh()
			if r == nil {
				return m
			}
			wanted, registers[m] = append(wanted, m), r
		}
		return registers[m]
	})
	JMP(LabelRef(end))
	Label(loads)
	for _, m := range wanted {
		VMOVUPS(m, registers[m])
	}
	JMP(LabelRef(start))
	Label(end)
}

// like returns a new register as wide as v.
func like(v Op) vec {
	if IsZMM(v) {
		return ZMM()
	}
	if IsXMM(v) {
		return XMM()
	}
	return YMM()
}

// op3 emits an instruction of two sources into a new register, which is as wide as the second.
func op3[F func(...Op) | func(a, b, c Op)](instruction F, a, b Op) vec {
	out := like(b)
	switch emit := any(instruction).(type) {
	case func(...Op):
		emit(a, b, out)
	case func(a, b, c Op):
		emit(a, b, out)
	}
	return out
}

// op2 emits an instruction of one source into a new 256-bit register.
func op2(instruction func(...Op), a Op) vec {
	out := YMM()
	instruction(a, out)
	return out
}

func load(m Mem) vec { return op2(VMOVUPS, m) }

// fold combines the 128-bit parts of v into one.
func fold(combine func(...Op), v vec) vec {
	part := XMM()
	if IsZMM(v) {
		half := YMM()
		VEXTRACTF64X4(U8(1), v, half)
		combine(v.AsY(), half, half)
		VEXTRACTF32X4(U8(1), half, part)
		v = half
	} else {
		VEXTRACTF128(U8(1), v, part)
	}
	combine(v.AsX(), part, part)
	return part
}

// reduce combines the 32-bit lanes of v, and returns the result in all four lanes of a register.
func reduce(combine func(...Op), v vec) vec {
	x := fold(combine, v)
	combine(op3(VPSHUFD, U8(0b01_00_11_10), x), x, x)
	combine(op3(VPSHUFD, U8(0b10_11_00_01), x), x, x)
	return x
}
