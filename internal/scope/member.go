// Package scope knows the instances that share a scope: this one's standing, which others are old,
// and what to do with the pods that they left.
//
// It makes no call itself. It is told what the watch showed, how each call ended and what time it
// is, and says which calls to make.
package scope

import (
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/poolmgr/poolmgr/internal/backoff"
)

// A Member is this instance's standing in its scope.
type Member struct {
	timeout time.Duration
	random  *rand.Rand

	id       string
	joined   bool // id has a heartbeat, so pods may be made under it
	joinedAt time.Duration
	beat     int64 // the latest sent

	freshUntil time.Duration
	err        error         // why the latest heartbeat failed
	downSince  time.Duration // meanwhile: nothing has come from the backend since
	// trustedSince is when this instance last had trouble of its own, before which a peer's
	// silence proves nothing.
	trustedSince time.Duration
}

// NewMember returns an instance that has yet to join, with the given HeartbeatTimeout.
func NewMember(timeout time.Duration, random *rand.Rand) *Member {
	m := &Member{timeout: timeout, random: random}
	m.Expel()
	return m
}

// ID returns the id that the instance's heartbeat and pods carry.
func (m *Member) ID() string { return m.id }

// Joined reports whether that id has a heartbeat.
func (m *Member) Joined() bool { return m.joined }

// Interval returns the time between heartbeats. It is also the timeout of a call about a heartbeat or the table.
func (m *Member) Interval() time.Duration { return m.timeout / 3 }

// FreshUntil returns the time after which the instance may have been taken for dead, so that no
// address goes out until a heartbeat has been tried. Trying is enough: pods go on serving through
// an outage.
func (m *Member) FreshUntil() time.Duration { return m.freshUntil }

// Err returns why the heartbeat is failing, or nil, and since when nothing has come from the backend.
func (m *Member) Err() (since time.Duration, err error) { return m.downSince, m.err }

// Heard notes a sign of life from the backend.
func (m *Member) Heard(now time.Duration) { m.downSince = now }

// NextBeat returns the Beat to send: in a renewal if the instance has Joined, or else in a create.
func (m *Member) NextBeat() int64 {
	m.beat++
	return m.beat
}

// Beaten notes how a heartbeat that began at the given time ended, and returns when the next is
// due. Being told that it is dead is for Expel. A young instance beats early, so that its Waits
// are stored even if it does not live to the usual time.
func (m *Member) Beaten(now, began time.Duration, err error) time.Duration {
	interval := m.Interval()
	if err != nil || m.err != nil || m.joined && now >= m.freshUntil {
		m.trustedSince = now
	}
	if err == nil {
		if !m.joined {
			m.joined, m.joinedAt = true, began
		}
		m.err, m.freshUntil = nil, began+m.timeout
		if age := began - m.joinedAt; age < interval {
			return m.joinedAt + min(max(2*age, 500*time.Millisecond), interval)
		}
		return began + interval
	}
	if m.err == nil {
		m.downSince = max(m.downSince, began)
	}
	m.err = fmt.Errorf("heartbeat: %w", err)
	if !m.joined {
		m.Expel() // the create may have landed, and to repeat it would succeed even if that were dead by then
	} else if now-began <= interval*3/2 { // a failure that took far longer was cut by a pause, and was no real try
		m.freshUntil = began + m.timeout
	}
	return now + backoff.Policy{First: interval / 5, Most: interval / 5}.Pause(1, m.random)
}

// Expel gives the instance a new id, which has no heartbeat: 60 random bits as the start of a DNS label.
func (m *Member) Expel() {
	id := []byte("i............")
	for i := range id[1:] {
		id[1+i] = "abcdefghijklmnopqrstuvwxyz234567"[m.random.IntN(32)]
	}
	m.id, m.joined, m.beat, m.freshUntil = string(id), false, 0, 0
}
