package scope

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/poolmgr/poolmgr/internal/format"
)

// Each heartbeat says how long its instance has waited on peers that may be old, and a new
// instance goes on from there. So hosts that each live only briefly still finish a clean-up
// between them. Every figure is a least time on some instance's own clock, so nothing goes early.

const (
	// maxWaits keeps a heartbeat's details within 4 KiB. The rest are found through older heartbeats.
	maxWaits = 32
	// maxChain bounds how many heartbeats are followed in a row.
	maxChain = 64
)

// Waits returns what this instance's heartbeat should say. Those that no older one does come first.
func (v *View) Waits(now time.Duration) map[string]format.Wait {
	waits, inherited := map[string]format.Wait{}, map[string]time.Duration{}
	for id, p := range v.peers {
		switch since, before := v.silence(p); {
		case id == v.member.id:
		case p.deadAt != 0:
			waits[id], inherited[id] = format.Wait{0, (p.deadBefore + now - p.deadAt).Milliseconds()}, p.deadBefore
		case p.beat != 0 && v.active(now) && v.member.err == nil && p.leaving(now):
			waits[id], inherited[id] = format.Wait{p.beat, (before + min(now-since, p.details.HeartbeatTimeout)).Milliseconds()}, before
		}
	}
	ids := slices.SortedFunc(maps.Keys(waits), func(a, b string) int {
		return cmp.Or(cmp.Compare(inherited[a], inherited[b]), cmp.Compare(a, b))
	})
	for _, id := range ids[min(len(ids), maxWaits):] {
		delete(waits, id)
	}
	return waits
}

// inheritWaits reads the first listing. To what a heartbeat says, it adds how long that heartbeat
// is itself known to have stood unchanged.
func (v *View) inheritWaits() {
	tellers := slices.Sorted(maps.Keys(v.peers)) // a chain that is cut short ends at the same place each time
	for changed, passes := true, 0; changed && passes < maxChain; passes++ {
		changed = false
		for _, name := range tellers {
			teller := v.peers[name]
			for id, wait := range teller.details.Waited {
				p := v.peers[id]
				if p == nil || p == teller || wait[0] != p.beat && (wait[0] != 0 || p.deadAt == 0) {
					continue
				}
				known, age := &p.silentBefore, teller.silentBefore // silence counts only while somebody watched
				if wait[0] == 0 {
					known, age = &p.deadBefore, max(age, teller.deadBefore)
				}
				if waited := min(age+time.Duration(min(max(wait[1], 0), format.Longest.Milliseconds()))*time.Millisecond, format.Longest); waited > *known {
					*known, changed = waited, true
				}
			}
		}
	}
}
