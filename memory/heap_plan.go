package memory

import (
	"cmp"
	"slices"
)

// A relocationTrigger is a reason to relocate. It decides which pages to empty, and into what.
type relocationTrigger int

const (
	// underPressure empties any page whose blocks fit in room already held.
	underPressure relocationTrigger = iota
	// tooManyPools empties outdated pages, taking new pages if need be.
	tooManyPools
	// onRequest also empties the current pages that have an eighth or more to spare.
	onRequest
)

// maxOutdatedPools is how many outdated pools are not yet too many.
const maxOutdatedPools = 3

// A pageSnapshot is all that a plan knows of a page.
type pageSnapshot struct {
	outdated, held bool
	live           int
	blocks, holes  []int // their sizes; blocks largest first
}

// empties reports whether the trigger would have p emptied.
func (t relocationTrigger) empties(p pageSnapshot) bool {
	if p.held || p.live == 0 {
		return false
	}
	spare := 0
	for _, size := range p.holes {
		spare += size
	}
	return p.outdated || t == underPressure || t == onRequest && 8*spare >= p.live+spare
}

// fills reports whether the trigger lets p take blocks. An empty page is better released.
func (t relocationTrigger) fills(p pageSnapshot) bool {
	return p.live > 0 && (t == underPressure || !p.outdated && !t.empties(p))
}

// A relocationPlan empties whole pages: moving only some of a page's blocks frees nothing.
type relocationPlan struct {
	moves   []plannedMove
	newPage int // the size of the page to take, which the moves fill exactly; 0 for none
}

// A plannedMove takes a block to the front of what is left of a hole.
type plannedMove struct{ from, to snapshotIndex }

// A snapshotIndex names a block or a hole by its indices in a snapshot.
type snapshotIndex struct{ page, span int }

// theNewPage stands for the one hole of the page that a plan takes.
var theNewPage = snapshotIndex{page: -1}

// A plannedHole is a hole, less what a plan has put in it.
type plannedHole struct {
	at   snapshotIndex
	left int
}

// planRelocation chooses the pages to empty and the places of their blocks, in holes or in one new
// page of at most allowance bytes. It reads nothing but its arguments, and changes nothing.
func planRelocation(pages []pageSnapshot, trigger relocationTrigger, allowance int) relocationPlan {
	order := cheapestPagesFirst(pages)
	var holes []plannedHole
	for _, i := range slices.Backward(order) { // fill first the pages least likely to be emptied
		if trigger.fills(pages[i]) {
			for j, size := range pages[i].holes {
				holes = append(holes, plannedHole{snapshotIndex{i, j}, size})
			}
		}
	}
	holes = append(holes, plannedHole{theNewPage, allowance})

	var plan relocationPlan
	filled := map[int]bool{}
	for _, i := range order {
		if filled[i] || !trigger.empties(pages[i]) {
			continue
		}
		if moves, rest := planPage(pages, i, holes); moves != nil {
			plan.moves, holes = append(plan.moves, moves...), rest
			for _, m := range moves {
				filled[m.to.page] = true
			}
		}
	}
	plan.newPage = allowance - holes[len(holes)-1].left
	return plan
}

// cheapestPagesFirst orders the pages for emptying: outdated ones, then current ones, and each by
// fewest live bytes.
func cheapestPagesFirst(pages []pageSnapshot) []int {
	var outdated, current []int
	for i, p := range pages {
		if p.outdated {
			outdated = append(outdated, i)
		} else {
			current = append(current, i)
		}
	}
	byLive := func(i, j int) int { return cmp.Compare(pages[i].live, pages[j].live) }
	slices.SortStableFunc(outdated, byLive)
	slices.SortStableFunc(current, byLive)
	return append(outdated, current...)
}

// planPage finds places for all the blocks of a page, and returns the holes that then remain. If
// some block has no place it returns no moves.
func planPage(pages []pageSnapshot, page int, holes []plannedHole) (moves []plannedMove, rest []plannedHole) {
	rest = slices.DeleteFunc(slices.Clone(holes), func(h plannedHole) bool { return h.at.page == page })
	for block, size := range pages[page].blocks {
		i := slices.IndexFunc(rest, func(h plannedHole) bool {
			backwards := h.at != theNewPage && pages[h.at.page].outdated && !pages[page].outdated
			return h.left >= size && !backwards
		})
		if i < 0 {
			return nil, nil
		}
		rest[i].left -= size
		moves = append(moves, plannedMove{from: snapshotIndex{page, block}, to: rest[i].at})
	}
	return moves, rest
}
