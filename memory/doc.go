// Package memory manages the bytes that Sluice keeps on and near a device. It knows sizes,
// addresses and streams, and nothing of tensors or weight formats.
//
// # Vocabulary
//
// Experts travel from their source to the kernels through:
//
//   - [PinnedBuffer]: page-locked host memory, which a device can copy from at full speed.
//   - [Ring]: pinned staging slots, filled from a [Source] and drained by copies.
//   - [DeviceArena]: one device allocation, cut into slots that hold an expert each.
//   - [ExpertCache]: says which expert is in which slot, and loads those that are in none.
//   - lease: a hold on some slots, for as long as it takes to queue the kernels that read them.
//   - claim: a hold on all slots, for a step whose kernels find and fetch experts themselves.
//
// Everything else that a model needs comes from:
//
//   - [WorkspacePool]: scratch memory for one stream, in buckets whose sizes are powers of two.
//   - [Heap]: memory for tensors, on any stream.
//   - [Ledger]: counts, and may cap, what heaps and workspace pools hold. The arena is not on it.
//
// Within a heap:
//
//   - block: the bytes of one allocation. A [Handle] names it, since its address may change.
//   - page: one allocation from the device, cut into blocks and holes.
//   - pool: a set of pages. The small pool serves requests of up to 64 KiB and the current pool
//     the rest. A dedicated block has a page to itself.
//   - outdated: a pool that was current until a request came that was larger than its pages. It
//     serves nothing new, and returns its pages as they empty.
//   - use: the time from [Heap.Use] to [Heap.Done], in which work on a block is being queued.
//   - guard: the time from [Heap.Guard] to [Heap.Unguard], in which a raw address is abroad.
//   - relocation: emptying pages by moving their blocks. A use or a guard keeps a page in place.
//
// # The path of a heap allocation
//
// The cheapest case comes first:
//
//  1. Take the smallest hole that fits among the stream's own pages. If only that stream has
//     touched the hole, its order protects the old contents, and there is no device call.
//  2. Take a hole in another stream's page. The new stream waits for an event, recorded now, on
//     each stream that touched the hole. The host does not wait.
//  3. Take a new page. If the request is larger than the pool's pages, start a new current pool.
//  4. If that is refused, reclaim, release empty pages, relocate, and try once more for a page of
//     just the size needed. Then return an [*OutOfMemoryError].
package memory
