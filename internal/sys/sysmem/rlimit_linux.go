package sysmem

import (
	"math"
	"os"
	"runtime"
	"runtime/metrics"

	"golang.org/x/sys/unix"
)

// An rlimit caps the size of a process's mappings, whether or not they have been touched.
type rlimit struct {
	resource int
	usage    string // the line of /proc/self/status that it caps
	step     int    // the most that the Go runtime asks for at once, for small objects and a thread
	thread   int    // what a thread takes in a program with cgo: a stack, and an arena of malloc's
}

var rlimits = []rlimit{
	{unix.RLIMIT_DATA, "VmData:", 24 << 20, 8 << 20},
	{unix.RLIMIT_AS, "VmSize:", 80 << 20, 72 << 20},
}

// blockedThreads is about how many threads wait in reads at once, beside those that compute.
const blockedThreads = 16

// withinLimits returns what can be mapped now, and how much of that the runtime will not miss once
// it has all its threads and its heap has doubled. That is an estimate, so it takes a quarter at most.
func withinLimits() (now, lasting int) {
	now, lasting = math.MaxInt, math.MaxInt
	for _, r := range rlimits {
		var limit unix.Rlimit
		if unix.Getrlimit(r.resource, &limit) != nil || limit.Cur > math.MaxInt {
			continue
		}
		used := readTable(os.DirFS("/"), "proc/self/status")[r.usage] << 10
		room := max(int(limit.Cur)-used-r.step, 0)
		threads := max(runtime.GOMAXPROCS(0)+blockedThreads-metric("/sched/threads/total:threads"), 0)
		growth := threads*r.thread + metric("/gc/heap/live:bytes")
		now, lasting = min(now, room), min(lasting, room-min(growth, room/4))
	}
	return now, lasting
}

func metric(name string) int {
	sample := []metrics.Sample{{Name: name}}
	metrics.Read(sample)
	return int(sample[0].Value.Uint64())
}
