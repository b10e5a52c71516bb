package gguf

import (
	"encoding/binary"
	"math"
	"unsafe"

	"github.com/pkg/errors"
)

// ErrNoKey is matched by the error for a key that the metadata lacks.
var ErrNoKey = errors.New("is missing")

var le = binary.LittleEndian

// kind is the type of a metadata value, numbered as in the file.
type kind uint32

const (
	kindUint8 kind = iota
	kindInt8
	kindUint16
	kindInt16
	kindUint32
	kindInt32
	kindFloat32
	kindBool
	kindString
	kindArray
	kindUint64
	kindInt64
	kindFloat64
	kinds
)

// widths holds the size of each kind, or the least size of those whose size varies.
var widths = [kinds]int{1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8}

// A Value is one entry of the metadata. It stays encoded until it is asked for, so a vocabulary
// costs a reader that has no use for it nothing but its bytes.
type Value struct {
	kind kind
	raw  []byte // as in the file, known to be well formed, and never written to: strings share it
}

// Metadata holds a file's settings. Its methods fail if a key is absent, with [ErrNoKey], or holds
// another type. Those that return slices take a single value as a list of one.
type Metadata map[string]Value

// Has reports whether key is present.
func (m Metadata) Has(key string) bool {
	_, ok := m[key]
	return ok
}

// Int returns an integer of any width.
func (m Metadata) Int(key string) (int, error) { return single(m, key, "an integer", Value.int) }

// Float returns a number of any type.
func (m Metadata) Float(key string) (float64, error) { return single(m, key, "a number", Value.float) }

// Bool returns a boolean.
func (m Metadata) Bool(key string) (bool, error) { return single(m, key, "a boolean", Value.bool) }

// String returns a string.
func (m Metadata) String(key string) (string, error) { return single(m, key, "a string", Value.string) }

// Ints returns a list of integers.
func (m Metadata) Ints(key string) ([]int, error) { return list(m, key, "integers", Value.int) }

// Floats returns a list of numbers.
func (m Metadata) Floats(key string) ([]float64, error) { return list(m, key, "numbers", Value.float) }

// Bools returns a list of booleans.
func (m Metadata) Bools(key string) ([]bool, error) { return list(m, key, "booleans", Value.bool) }

// Strings returns a list of strings.
func (m Metadata) Strings(key string) ([]string, error) { return list(m, key, "strings", Value.string) }

func single[T any](m Metadata, key, want string, decode func(Value) (T, bool)) (x T, err error) {
	v, ok := m[key]
	if !ok {
		return x, errors.WithMessagef(ErrNoKey, "key %s", key)
	}
	if x, ok = decode(v); !ok {
		return x, errors.Errorf("key %s does not hold %s", key, want)
	}
	return x, nil
}

func list[T any](m Metadata, key, want string, decode func(Value) (T, bool)) ([]T, error) {
	v, ok := m[key]
	if !ok {
		return nil, errors.WithMessagef(ErrNoKey, "key %s", key)
	}
	k, n, raw := v.elements()
	if n > maxList {
		return nil, errors.Errorf("key %s has %d entries, over the limit of %d", key, n, maxList)
	}
	var xs []T
	for range n {
		size := widths[k]
		if k == kindString {
			size += int(le.Uint64(raw))
		}
		x, ok := decode(Value{k, raw[:size]})
		if !ok {
			return nil, errors.Errorf("key %s does not hold %s", key, want)
		}
		if xs == nil {
			xs = make([]T, 0, n)
		}
		xs, raw = append(xs, x), raw[size:]
	}
	return xs, nil
}

func (v Value) elements() (k kind, n int, raw []byte) {
	if v.kind != kindArray {
		return v.kind, 1, v.raw
	}
	return kind(le.Uint32(v.raw)), int(le.Uint64(v.raw[4:])), v.raw[12:]
}

func (v Value) int() (int, bool) {
	switch v.kind {
	case kindUint8:
		return int(v.raw[0]), true
	case kindInt8:
		return int(int8(v.raw[0])), true
	case kindUint16:
		return int(le.Uint16(v.raw)), true
	case kindInt16:
		return int(int16(le.Uint16(v.raw))), true
	case kindUint32:
		return int(le.Uint32(v.raw)), true
	case kindInt32:
		return int(int32(le.Uint32(v.raw))), true
	case kindUint64, kindInt64:
		n := int(le.Uint64(v.raw))
		return n, n >= 0 || v.kind == kindInt64
	}
	return 0, false
}

func (v Value) float() (float64, bool) {
	switch v.kind {
	case kindFloat32:
		return float64(math.Float32frombits(le.Uint32(v.raw))), true
	case kindFloat64:
		return math.Float64frombits(le.Uint64(v.raw)), true
	}
	n, ok := v.int()
	return float64(n), ok
}

func (v Value) bool() (value, ok bool) { return v.raw[0] != 0, v.kind == kindBool }

func (v Value) string() (string, bool) {
	if v.kind != kindString {
		return "", false
	}
	text := v.raw[8:]
	return unsafe.String(unsafe.SliceData(text), len(text)), true
}

// alignment returns what the offsets of tensors are multiples of.
func (m Metadata) alignment() (int64, error) {
	if !m.Has(alignmentKey) {
		return defaultAlignment, nil
	}
	n, err := m.Int(alignmentKey)
	if err == nil && (n < 1 || n > math.MaxUint32) {
		err = errors.Errorf("the alignment, %d, is not a positive 32-bit number", n)
	}
	return int64(n), err
}
