// Package agenda lists the things that need a look, now or at a given time. A time of zero stands for none.
package agenda

import (
	"time"

	"github.com/poolmgr/poolmgr/internal/ranked"
)

// batch is how many timers ring at once, so that the caller can give up its lock between them.
const batch = 64

// Earliest returns the earliest of some times, any of which may be none.
func Earliest(times ...time.Duration) (earliest time.Duration) {
	for _, at := range times {
		if earliest == 0 || at != 0 && at < earliest {
			earliest = at
		}
	}
	return earliest
}

// An Agenda's zero value is empty.
type Agenda[T any] struct{ dirty, timers ranked.Heap[*Task[T]] }

// A Task is one thing's place on an Agenda. A look that comes early or twice must be harmless.
type Task[T any] struct {
	subject      T
	agenda       *Agenda[T] // nil once it has ended
	dirty, timer ranked.Item[*Task[T]]
}

// Enrol ties a task to the Agenda.
func (a *Agenda[T]) Enrol(t *Task[T], subject T) {
	t.subject, t.agenda, t.dirty.Value, t.timer.Value = subject, a, t, t
}

// Next takes the subject that has been dirty longest, or returns the zero value.
func (a *Agenda[T]) Next() (subject T) {
	if t := a.dirty.First(); t != nil {
		t.dirty.Remove()
		subject = t.subject
	}
	return subject
}

// Ring makes some of the subjects dirty whose time has come.
func (a *Agenda[T]) Ring(now time.Duration) {
	for range batch {
		if at := a.Deadline(); at == 0 || at > now {
			return
		}
		t := a.timers.First()
		t.timer.Remove()
		t.MarkDirty()
	}
}

// Deadline returns the time of the next timer, or none.
func (a *Agenda[T]) Deadline() time.Duration {
	at, _ := a.timers.FirstRank()
	return time.Duration(at)
}

// MarkDirty asks for a look now.
func (t *Task[T]) MarkDirty() {
	if t.agenda != nil && !t.dirty.Queued() {
		t.agenda.dirty.Append(&t.dirty)
	}
}

// MarkDirtyAt asks for a look no later than the given time, which may be none.
func (t *Task[T]) MarkDirtyAt(at time.Duration) {
	if t.agenda != nil && at != 0 && (!t.timer.Queued() || int64(at) < t.timer.Rank()) {
		t.agenda.timers.Set(&t.timer, int64(at))
	}
}

// End takes the task off its Agenda for good.
func (t *Task[T]) End() {
	t.dirty.Remove()
	t.timer.Remove()
	t.agenda = nil
}
