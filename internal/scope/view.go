package scope

import (
	"maps"
	"slices"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/identity"
	"github.com/poolmgr/poolmgr/internal/ranked"
	"github.com/poolmgr/poolmgr/internal/shrink"
)

// A View is what the watch has shown of the scope, apart from the instance's own pods.
type View struct {
	member *Member
	own    format.Heartbeat

	watch       uint64 // numbers the Watch calls
	synced      bool   // the present one has listed everything
	firstSynced time.Duration

	peers    map[string]*peer // by id, this instance's included
	duePeers ranked.Heap[*peer]

	pods       shrink.Map[string, *Pod]
	byAddress  shrink.Map[string, *Pod] // the latest that was ready at each
	byFunction identity.Index[*Pod]
	parked     shrink.Index[string, *Pod] // by environment: those that could be adopted, and were not
	duePods    ranked.Heap[*Pod]
	turns      int64
	sessions   []Session // those whose callers may stop waiting
}

// NewView returns an empty view for an instance with the given settings.
func NewView(member *Member, own format.Heartbeat) *View {
	return &View{member: member, own: own, peers: map[string]*peer{}}
}

// A Step is one thing for the caller to do. Exactly one field is set.
type Step struct {
	// MarkDead and DeleteHeartbeat are calls to make, with the scope filled in, and to report to Called.
	MarkDead, DeleteHeartbeat *backend.Heartbeat
	// Pod is to be adopted, deleted or parked. It may also have gone.
	Pod *Pod
	// Session names a function whose callers should ask Elsewhere again.
	Session *Session
}

// Next returns the next step, and false if there is none. An instance that may have been taken
// for dead, or whose view is incomplete, leaves the scope alone.
func (v *View) Next(now time.Duration) (Step, bool) {
	if n := len(v.sessions); n > 0 {
		s := v.sessions[n-1]
		v.sessions = slices.Delete(v.sessions, n-1, n)
		return Step{Session: &s}, true
	}
	for at, ok := v.Deadline(now); ok && at <= now; at, ok = v.Deadline(now) {
		if step := v.judge(v.duePeers.First(), now); step != (Step{}) {
			return step, true
		}
	}
	if p := v.duePods.First(); p != nil && v.active(now) {
		if p.due.Remove(); p.Stateful() {
			v.sessions = append(v.sessions, p.Key()) // for when the caller has decided
		}
		return Step{Pod: p}, true
	}
	return Step{}, false
}

// Deadline returns when Next may have a step although nothing has changed.
func (v *View) Deadline(now time.Duration) (time.Duration, bool) {
	at, ok := v.duePeers.FirstRank()
	return time.Duration(at), ok && v.active(now)
}

func (v *View) active(now time.Duration) bool { return v.synced && now < v.member.freshUntil }

// Watch returns the number of the present Watch call, and whether it has listed everything.
func (v *View) Watch() (number uint64, synced bool) { return v.watch, v.synced }

// Rewatch notes that the next report comes from a new Watch call.
func (v *View) Rewatch() { v.watch, v.synced = v.watch+1, false }

// Synced forgets what went while no watch was running.
func (v *View) Synced(now time.Duration) {
	v.synced, v.member.trustedSince = true, now
	for _, p := range byName(slices.Collect(v.pods.Values())) {
		if p.watch < v.watch {
			v.PodGone(p.Status.Pod.Name)
		}
	}
	for _, id := range slices.Sorted(maps.Keys(v.peers)) {
		// This instance's own may be newer than the listing. Its next renewal will tell.
		if v.peers[id].watch < v.watch && id != v.member.id {
			v.HeartbeatGone(id)
		}
	}
	if v.firstSynced == 0 {
		v.firstSynced = now
		v.inheritWaits()
	}
}
