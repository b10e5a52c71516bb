package cpu

// A function that is handed to other cores lives on the heap, and so does whatever it captures. The
// loops here therefore pass their body its operands, and a body that captures nothing costs no
// allocation. Its parameters take the names of what it would otherwise capture.

// each calls f for every task in [0, tasks). The cost is that of them all.
func each[A any](l launch, args A, tasks, cost int, f func(l launch, args A, task, worker int)) {
	spread(l, taskLoop[A]{args, f}, tasks, cost)
}

type taskLoop[A any] struct {
	args A
	f    func(l launch, args A, task, worker int)
}

func (p taskLoop[A]) do(l launch, task, worker int) { p.f(l, p.args, task, worker) }

// ranges cuts n items of the given cost each into ranges, and calls f for each range.
func ranges[A any](l launch, args A, n, cost int, f func(l launch, args A, lo, hi, worker int)) {
	size := ceilDiv(taskCost, max(cost, 1))
	spread(l, rangeLoop[A]{args, n, size, f}, ceilDiv(n, size), n*cost)
}

type rangeLoop[A any] struct {
	args    A
	n, size int
	f       func(l launch, args A, lo, hi, worker int)
}

func (p rangeLoop[A]) do(l launch, task, worker int) {
	p.f(l, p.args, task*p.size, min(p.n, (task+1)*p.size), worker)
}

// A spaced is an operation with its scratch.
type spaced[Op, Space any] struct {
	op    *Op
	space Space
}

func with[Op, Space any](op *Op, space Space) spaced[Op, Space] { return spaced[Op, Space]{op, space} }

// A loop is a body with its operands.
type loop interface {
	do(l launch, task, worker int)
}

// spread does a loop's tasks, on all cores unless their total cost is low.
func spread[L loop](l launch, p L, tasks, cost int) {
	if tasks > 1 && cost >= 2*taskCost {
		s := sharedOf[L](l.shared)
		s.launch, s.loop = l, p
		l.host.Parallel(tasks, s.do)
		return
	}
	for task := range tasks {
		p.do(l, task, 0)
	}
}

// A sharedLoop is where other cores find a loop.
type sharedLoop[L loop] struct {
	launch launch
	loop   L
	do     func(task, worker int)
}

// sharedLoops are those of one launch, one of each type. They last from run to run.
type sharedLoops []any

func sharedOf[L loop](all *sharedLoops) *sharedLoop[L] {
	for _, s := range *all {
		if s, ok := s.(*sharedLoop[L]); ok {
			return s
		}
	}
	s := new(sharedLoop[L])
	s.do = func(task, worker int) { s.loop.do(s.launch, task, worker) }
	*all = append(*all, s)
	return s
}
