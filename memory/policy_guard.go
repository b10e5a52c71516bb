package memory

import (
	"sync/atomic"

	"github.com/pkg/errors"
)

// A guardedPolicy keeps a caller's policy from harming the cache. A policy is called while slots
// change hands, so its panic would leave an expert mapped to bytes that are not its own. Instead the
// call does nothing, and the cache refuses later requests.
type guardedPolicy struct {
	inner   Policy
	failure *atomic.Pointer[error] // the cache's
	experts []int                  // a copy, which the policy may reorder
}

// guardPolicies returns a maker of guarded policies, which put their first panic in failure.
func guardPolicies(newPolicy func() Policy, failure *atomic.Pointer[error]) func() Policy {
	return func() (p Policy) {
		g := &guardedPolicy{failure: failure}
		defer g.recover()
		p = g
		g.inner = newPolicy()
		return p
	}
}

func (g *guardedPolicy) recover() {
	if p := recover(); p != nil {
		err := errors.Errorf("the eviction policy panicked: %v", p)
		g.failure.CompareAndSwap(nil, &err)
	}
}

func (g *guardedPolicy) Start(experts []int) {
	defer g.recover()
	g.inner.Start(experts)
}

func (g *guardedPolicy) Step(layer int, experts []int) {
	defer g.recover()
	g.experts = append(g.experts[:0], experts...)
	g.inner.Step(layer, g.experts)
}

func (g *guardedPolicy) Add(k ExpertKey) {
	defer g.recover()
	g.inner.Add(k)
}

func (g *guardedPolicy) Remove(k ExpertKey) {
	defer g.recover()
	g.inner.Remove(k)
}

func (g *guardedPolicy) Victim(allowed func(ExpertKey) bool) (ExpertKey, bool) {
	defer g.recover()
	return g.inner.Victim(allowed)
}

func (g *guardedPolicy) rank(dst []ExpertKey, n int) []ExpertKey {
	if r, ok := g.inner.(ranker); ok { // which only this package's are
		return r.rank(dst, n)
	}
	return dst
}
