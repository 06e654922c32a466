package scope

import (
	"cmp"
	"errors"
	"iter"
	"maps"
	"slices"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/backoff"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/identity"
	"github.com/poolmgr/poolmgr/internal/ranked"
	"github.com/poolmgr/poolmgr/internal/shrink"
)

var callPauses = backoff.Policy{First: time.Second, Most: time.Second}

// A peer is an instance that has a heartbeat or a pod in the scope.
type peer struct {
	id      string
	beat    int64 // zero while the watch shows no heartbeat
	details format.Heartbeat
	watch   uint64        // the latest that showed the heartbeat
	heardAt time.Duration // when the beat last changed
	renewed bool          // it has changed at all
	deadAt  time.Duration // when this instance learned that it is old, or zero
	expired bool          // its pods have had their time
	// What instances before this one waited for its silence to last, and for its requests to end.
	silentBefore, deadBefore time.Duration

	calling bool
	callAt  time.Duration
	due     ranked.Item[*peer]
	pods    shrink.Map[*Pod, *Pod]
	awaited map[Session]bool
}

func (v *View) peer(id string) *peer {
	p := v.peers[id]
	if p == nil {
		p = &peer{id: id, details: format.DecodeHeartbeat("", v.own)}
		p.due.Value, v.peers[id] = p, p
	}
	return p
}

// SawHeartbeat takes in a report of the watch. Its cost does not depend on the peer's pods.
func (v *View) SawHeartbeat(now time.Duration, h backend.Heartbeat) {
	p := v.peer(h.Instance)
	if h.Beat != p.beat {
		p.heardAt, p.renewed, p.silentBefore = now, p.beat != 0, 0
	}
	p.beat, p.details, p.watch = h.Beat, format.DecodeHeartbeat(h.Details, v.own), v.watch
	if h.Dead {
		v.bury(p, now)
	}
	if !p.leaving(now) {
		v.release(p)
	}
	v.duePeers.Set(&p.due, 0)
}

// HeartbeatGone takes in a report of the watch.
func (v *View) HeartbeatGone(id string) {
	if p := v.peers[id]; p != nil {
		p.beat = 0
		v.duePeers.Set(&p.due, 0)
	}
}

// EchoedAt returns since when the watch has shown no new beat of this instance's own, with no excuse.
func (v *View) EchoedAt() time.Duration {
	since, _ := v.silence(v.peer(v.member.id))
	return since
}

// Alive reports whether an instance has a heartbeat, and is not known to be old.
func (v *View) Alive(id string) bool {
	p := v.peers[id]
	return p != nil && p.beat != 0 && p.deadAt == 0
}

// Owned yields an instance's pods.
func (v *View) Owned(id string) iter.Seq[*Pod] {
	return cmp.Or(v.peers[id], new(peer)).pods.Values()
}

// HasSuccessor reports whether a live peer would adopt what this instance offers.
func (v *View) HasSuccessor() bool {
	for _, p := range v.peers {
		if p.id != v.member.id && p.beat != 0 && p.deadAt == 0 && p.details.Handover && !p.details.Closing {
			return true
		}
	}
	return false
}

// leaving reports whether the peer is closing, or may have crashed.
func (p *peer) leaving(now time.Duration) bool {
	return !p.renewed || now-p.heardAt > p.details.HeartbeatTimeout/2 || p.details.Closing && p.details.Handover
}

// release lets the callers that wait for the peer to leave look again.
func (v *View) release(p *peer) {
	v.sessions = append(v.sessions, slices.SortedFunc(maps.Keys(p.awaited), identity.Compare)...)
	p.awaited = nil
}

func (v *View) bury(p *peer, now time.Duration) {
	if p.deadAt == 0 {
		p.deadAt, p.callAt = now, 0
		v.lookAtAll(p)
		v.release(p)
	}
}

// credit is what the waits of earlier instances count for. An outage may lie between their lives
// and this one's, so the first few HeartbeatTimeouts count for nothing: only a long run of short
// lives shortens a wait.
func (p *peer) credit(before time.Duration) time.Duration {
	return max(before-2*p.details.HeartbeatTimeout, 0)
}

// expiry returns when an old peer's requests are surely over.
func (p *peer) expiry() time.Duration {
	return p.deadAt + p.details.MaxFunctionTimeout - p.credit(p.deadBefore)
}

// silence returns since when this instance has had no sign of the peer, and what others waited before.
func (v *View) silence(p *peer) (since, before time.Duration) {
	if untroubled := v.member.trustedSince == v.firstSynced; untroubled {
		before = p.silentBefore
	}
	return max(p.heardAt, v.member.trustedSince), before
}

// judge deals with a peer whose time has come. One that has been silent for its timeout, or has no
// heartbeat, is to be marked dead. That is only a suspicion: the backend's conditional write
// decides, so lag cannot kill a peer. An old one's heartbeat goes after its last pod.
func (v *View) judge(p *peer, now time.Duration) (step Step) {
	p.due.Remove()
	since, before := v.silence(p)
	callAt, call := p.callAt, &step.DeleteHeartbeat
	switch {
	case p.calling:
		return step
	case p.id == v.member.id: // until this instance has another id
		callAt = now + v.member.timeout
	case p.beat == 0 && p.pods.Len() == 0:
		delete(v.peers, p.id)
		return step
	case p.deadAt == 0 && v.member.err != nil: // the trouble may be on this side
		callAt = now + time.Second
	case p.deadAt == 0:
		if call = &step.MarkDead; p.beat != 0 {
			callAt = max(callAt, since+p.details.HeartbeatTimeout-p.credit(before))
		}
	case p.pods.Len() == 0:
	case now < p.expiry():
		callAt = p.expiry()
	default:
		if !p.expired {
			p.expired = true
			v.lookAtAll(p)
		}
		return step
	}
	if now < callAt {
		v.duePeers.Set(&p.due, int64(callAt))
	} else {
		p.calling, *call = true, &backend.Heartbeat{Instance: p.id, Beat: p.beat}
	}
	return step
}

// Called takes in the outcome of a step's call, and reports whether it showed that the peer is old.
func (v *View) Called(now time.Duration, step Step, err error) (old bool) {
	h := cmp.Or(step.MarkDead, step.DeleteHeartbeat)
	p, missing := v.peers[h.Instance], errors.Is(err, backend.ErrNotFound)
	p.calling, p.callAt = false, now+callPauses.Pause(1, v.member.random)
	v.duePeers.Set(&p.due, 0)
	switch {
	case step.DeleteHeartbeat != nil:
		if err == nil || missing {
			p.beat = 0
		}
	case p.deadAt != 0:
	case missing, err == nil && h.Beat != 0:
		v.bury(p, now)
		return true
	default:
		p.heardAt, p.silentBefore = now, 0
	}
	return false
}
