// Package lora makes low-rank adapters for a model, and reads and writes them in folders as PEFT does.
//
// Matrices go by the names and layouts that transformers 5 gives them, whatever file the model is in.
package lora

import (
	"encoding/binary"
	"hash/fnv"
	"math"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/moe"
)

// A Base is a model, as far as its adapters are concerned.
type Base struct {
	Name    string // by which transformers would load it
	Family  string // its model_type
	Root    string // what transformers puts before the names of its targets, such as "model."
	Targets []Target
}

// A Target is a matrix that can have an adapter, or one matrix of each of a layer's experts.
type Target struct {
	Name                     string // such as "layers.3.self_attn.q_proj" or "layers.3.mlp.experts.gate_up_proj"
	Inputs, Outputs, Experts int
	Kind                     Kind
}

// A Kind is the part of a layer that a target is in.
type Kind int

// The kinds of target.
const (
	Attention Kind = iota // delta nets too
	Shared                // a shared expert, or a dense network
	Routed                // these are parameters to PEFT, and no modules
	Gate                  // a module that routes, or that gates a shared expert
	Router                // a module's parameter that routes
)

// Adapters are known by their targets' names.
type Adapters = map[string]moe.Adapter

var groups = map[string][]Kind{
	"attention": {Attention}, "shared": {Shared}, "experts": {Routed}, "router": {Gate, Router},
	"all": {Attention, Shared, Routed},
}

// Select returns the targets that some words name. A word is attention, shared, experts, all (those three)
// or router; or how names end, such as q_proj. As in PEFT, gate_proj and up_proj name gate_up_proj too.
func (b Base) Select(words ...string) ([]Target, error) {
	names := func(word string, t Target) bool {
		if kinds, ok := groups[word]; ok {
			return slices.Contains(kinds, t.Kind)
		}
		return endsWith(t.Name, word) || (word == "gate_proj" || word == "up_proj") && endsWith(t.Name, fusedName)
	}
	for _, word := range words {
		if !slices.ContainsFunc(b.Targets, func(t Target) bool { return names(word, t) }) {
			return nil, errors.Errorf("the model has nothing called %.64q: name attention, shared, experts, router, all, or any of %s",
				word, strings.Join(modulesOf(b.Targets), ", "))
		}
	}
	return slices.DeleteFunc(slices.Clone(b.Targets), func(t Target) bool {
		return !slices.ContainsFunc(words, func(word string) bool { return names(word, t) })
	}), nil
}

const fusedName = "gate_up_proj"

func endsWith(name, end string) bool { return strings.HasSuffix("."+name, "."+end) }

func endsWithAny(name string, ends []string) bool {
	return slices.ContainsFunc(ends, func(end string) bool { return endsWith(name, end) })
}

// module returns the target's name within its layer.
func (t Target) module() string { return strings.SplitN(t.Name, ".", 3)[2] }

func modulesOf(targets []Target) (modules []string) {
	for _, t := range targets {
		modules = append(modules, t.module())
	}
	slices.Sort(modules)
	return slices.Compact(modules)
}

func (t Target) adapter(rank int, scale float64) moe.Adapter {
	return moe.Adapter{Rank: rank, Inputs: t.Inputs, Outputs: t.Outputs, Experts: t.Experts, Scale: scale}
}

// New returns adapters that change nothing yet. As in PEFT, B is zero, A is uniform within ±1/√inputs, and
// the scale is alpha/rank. They take no memory, since their values are drawn as they are read.
func New(targets []Target, rank int, alpha float64, seed uint64) Adapters {
	adapters := Adapters{}
	for _, t := range targets {
		name := fnv.New64()
		name.Write([]byte(t.Name))
		a := t.adapter(rank, alpha/float64(rank))
		a.Source = fresh{seed ^ name.Sum64(), 1 / math.Sqrt(float64(t.Inputs))}
		adapters[t.Name] = a
	}
	return adapters
}

type fresh struct {
	seed  uint64
	bound float64
}

func (f fresh) ReadExpert(expert int, part moe.Part, offset int, dst []byte) error {
	if clear(dst); part == moe.AdapterB {
		return nil
	}
	const block = 256 << 10 // the bytes that one seed gives, so that no read has to draw all before it
	for len(dst) > 0 {
		skipped := offset % block
		random, values := rand.New(rand.NewPCG(f.seed+uint64(offset/block), uint64(expert))), []byte{}
		for len(values) < min(skipped+len(dst), block) {
			values = binary.LittleEndian.AppendUint32(values, math.Float32bits(float32(f.bound*(2*random.Float64()-1))))
		}
		n := copy(dst, values[skipped:])
		dst, offset = dst[n:], offset+n
	}
	return nil
}

// Check returns an error unless each adapter is for one of the base's targets, and has its sizes.
func (b Base) Check(adapters Adapters) error {
	found := 0
	for _, t := range b.Targets {
		a, ok := adapters[t.Name]
		if !ok {
			continue
		}
		if found++; a.Experts != t.Experts || a.Outputs != t.Outputs || a.Inputs != t.Inputs {
			return errors.Errorf("the adapter of %s is for another model, in which that is %d×%d×%d and not %d×%d×%d",
				t.Name, a.Experts, a.Outputs, a.Inputs, t.Experts, t.Outputs, t.Inputs)
		}
	}
	if found < len(adapters) {
		return errors.Errorf("the adapters are for another model: %d of them have no target in this one", len(adapters)-found)
	}
	return nil
}
