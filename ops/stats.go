package ops

import "github.com/sluice/sluice/memory"

// Stats describes what a runtime has done and what it holds. It marshals to JSON, so that
//
//	expvar.Publish("sluice", expvar.Func(func() any { return rt.Stats() }))
//
// publishes it.
type Stats struct {
	Cache      memory.CacheStats     `json:"cache"`
	Heap       memory.HeapStats      `json:"heap"`        // dense weights, values and KV caches
	PinnedHeap memory.HeapStats      `json:"pinned_heap"` // tensors from Engine.Alloc
	Workspace  memory.WorkspaceStats `json:"workspace"`   // summed over all streams

	ArenaBytes int `json:"arena_bytes"`
	// DeviceBytes is the arena, the heap and the workspaces. It leaves out the driver's own memory.
	DeviceBytes     int `json:"device_bytes"`
	PeakDeviceBytes int `json:"peak_device_bytes"`
	PinnedBytes     int `json:"pinned_bytes"` // all host memory that the runtime has pinned
}

// Stats returns the runtime's present figures, without waiting for runs in flight.
func (rt *Runtime) Stats() Stats { return Stats(rt.core.Stats()) }
