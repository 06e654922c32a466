package slots

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr/internal/seeded"
)

// A pod has a Slot, and the model's own account of it.
type pod struct {
	slot                          Slot[*pod]
	removed, unready, held, spent bool
	leases                        int
	lastUsed, lookedUp            time.Duration
}

func (p *pod) Slot() *Slot[*pod] { return &p.slot }

func TestTheOldestPodWithRoomIsChosenAndTheCountsMatch(t *testing.T) {
	seeded.Run(t, 50, func(t *testing.T, random *rand.Rand) {
		var set Set[*pod]
		var pods, open []*pod // oldest first
		limit, singleUse := random.IntN(4), random.IntN(4) == 0
		set.SetLimit(limit, singleUse)
		for now := time.Duration(1); now < 400; now++ {
			event, p := random.IntN(20), new(pod)
			if len(pods) > 0 && event > 0 {
				p = seeded.Pick(random, pods...)
			}
			switch {
			case len(pods) == 0 || event == 0:
				set.Add(p, now)
				pods, p.lastUsed = append(pods, p), now
			case event == 1 && len(open) > 1 && p != open[0]:
				if set.Replace(open[0], p); p.leases+open[0].leases == 0 && p.lookedUp == 0 {
					p.lastUsed = open[0].lastUsed
				}
				open[0].removed = true
			case event == 1:
				set.Remove(p)
				p.removed = true
			case event == 2:
				limit = random.IntN(4)
				set.SetLimit(limit, singleUse)
			case event < 5:
				p.unready = random.IntN(3) == 0
				set.SetReady(p, !p.unready)
			case event < 7:
				until := seeded.Pick(random, 0, 0, now)
				set.Hold(p, until)
				p.held = until != 0
			case event < 14 && p.leases > 0:
				set.Release(p, now)
				p.leases, p.lastUsed = p.leases-1, now
			case len(open) > 0:
				if p = set.Take(now, event == 19); p != open[0] {
					t.Fatalf("pod %d was chosen, want %d", slices.Index(pods, p), slices.Index(pods, open[0]))
				}
				if p.lastUsed = now; event == 19 {
					p.lookedUp = now
				} else {
					p.leases, p.spent = p.leases+1, singleUse
				}
			}

			var want Counts
			open = nil
			for i, p := range pods {
				if s := p.Slot(); s.Leases() != p.leases || s.LastUsed() != p.lastUsed || s.LookedUp() != p.lookedUp || s.Spent() != p.spent || s.InService() == p.removed {
					t.Fatalf("pod %d differs from its slot: %+v", i, p)
				}
				if want.Leases += p.leases; p.removed {
					continue
				}
				if want.Pods++; p.held {
					want.Held++
				}
				if p.unready {
					want.Unready++
				} else if !p.spent {
					if want.Usable++; !p.held && (limit == 0 || p.leases < limit) {
						want.Open, open = want.Open+1, append(open, p)
					}
				}
			}
			if got := set.Counts(); got != want || len(slices.Collect(set.All())) != want.Pods || len(slices.Collect(set.Open())) != want.Open {
				t.Fatalf("got %+v, want %+v", got, want)
			}
		}
	})
}
