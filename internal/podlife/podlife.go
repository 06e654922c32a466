// Package podlife is a pod's life: its states, the moves between them, and what a backend's
// report means in each.
package podlife

import (
	"fmt"
	"slices"
	"time"

	"github.com/poolmgr/poolmgr/backend"
)

// A State is a step in a pod's life.
type State uint8

// The states, in the order in which a pod passes through them, unless an offer is taken back.
const (
	Unborn       State = iota
	Adopting           // another instance's, until the backend agrees that it is this one's
	Starting           // created, and not ready yet
	Blocked            // the same, behind a known obstacle
	Warm               // ready and generic
	Specializing       // loading a function
	Serving            // takes requests while it is ready
	Draining           // waits for its last requests, or for its cancelled load to end
	Offering           // being left for a successor
	Offered            // recorded as left
	Deleting           // until the backend confirms
	Gone
)

// table is the whole life. A pod never returns to the pool, and never serves again once it drains.
var table = [...]struct {
	name string
	next []State
}{
	Unborn:       {"unborn", []State{Starting, Adopting}},
	Adopting:     {"adopting", []State{Warm, Serving, Gone}},
	Starting:     {"starting", []State{Blocked, Warm, Deleting, Gone}},
	Blocked:      {"blocked", []State{Starting, Warm, Deleting, Gone}},
	Warm:         {"warm", []State{Specializing, Offering, Deleting, Gone}},
	Specializing: {"specializing", []State{Serving, Draining, Gone}},
	Serving:      {"serving", []State{Draining, Gone}},
	Draining:     {"draining", []State{Offering, Deleting, Gone}},
	Offering:     {"offering", []State{Offered, Draining, Gone}},
	Offered:      {"offered", []State{Draining, Gone}},
	Deleting:     {"deleting", []State{Gone}},
	Gone:         {"gone", nil},
}

func (s State) String() string { return table[s].name }

// Generic reports whether the pod is one of its pool's.
func (s State) Generic() bool { return s >= Starting && s <= Warm }

// A Life is where one pod stands. The zero value is Unborn.
type Life struct {
	state       State
	born, since time.Duration
}

// State returns the present state.
func (l *Life) State() State { return l.state }

// Born returns the time of the first move.
func (l *Life) Born() time.Duration { return l.born }

// Since returns the time of the latest move.
func (l *Life) Since() time.Duration { return l.since }

// Move changes the state. A move that is not in the table is a bug, and panics.
func (l *Life) Move(to State, now time.Duration) {
	if !slices.Contains(table[l.state].next, to) {
		panic(fmt.Sprintf("poolmgr: a pod cannot go from %v to %v", l.state, to))
	}
	if l.state == Unborn {
		l.born = now
	}
	l.state, l.since = to, now
}

// Counts has the number of pods in each state.
type Counts [Gone]int32

// Move follows one pod's move.
func (c *Counts) Move(from, to State) {
	if from != Unborn {
		c[from]--
	}
	if to != Gone {
		c[to]++
	}
}

// In returns the number of pods in the states from first to last.
func (c *Counts) In(first, last State) (n int) {
	for _, count := range c[first : last+1] {
		n += int(count)
	}
	return n
}

// Total returns the number of pods.
func (c *Counts) Total() int { return c.In(Adopting, Deleting) }

// Ready reports whether a status says that the pod can take requests.
func Ready(s backend.Status) bool { return s.Phase == backend.Ready && s.Pod.Address != "" }

// After returns the state that a backend's report leads to, which is often the same. Draining
// stands for any way out of use.
func After(s State, report backend.Status) State {
	switch {
	case s == Adopting || s > Serving:
		return s
	case report.Phase >= backend.Failed:
		return Draining
	case !s.Generic():
		return s // a function's pod is worth waiting for
	case Ready(report) && !report.Stale:
		return Warm
	case s == Warm:
		return Draining // a new one is cheaper than the doubt
	case report.Phase == backend.Blocked:
		return Blocked
	}
	return Starting
}
