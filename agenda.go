package poolmgr

import (
	"time"

	"github.com/poolmgr/poolmgr/internal/ranked"
)

// An instant is a time on the instance's own monotonic clock. Zero stands for none.
type instant = time.Duration

// earliest returns the earlier of two times, either of which may be none.
func earliest(a, b instant) instant {
	if a == 0 || b != 0 && b < a {
		return b
	}
	return a
}

// An agenda lists the pods, the functions or the pools that reconcile must look at, now or later.
type agenda[T any] struct{ dirty, timers ranked.Heap[*task[T]] }

// A task is one thing's place on its agenda. A look that comes early or twice is harmless.
type task[T any] struct {
	subject      T
	agenda       *agenda[T] // nil once the subject has gone
	dirty, timer ranked.Item[*task[T]]
}

func (a *agenda[T]) enrol(t *task[T], subject T) {
	t.subject, t.agenda, t.dirty.Value, t.timer.Value = subject, a, t, t
}

// next takes the subject that has been dirty longest, or returns the zero value.
func (a *agenda[T]) next() (subject T) {
	if t := a.dirty.First(); t != nil {
		t.dirty.Remove()
		subject = t.subject
	}
	return subject
}

// ring makes some of the subjects dirty whose time has come. It takes few, so that the lock is
// given up between them.
func (a *agenda[T]) ring(now instant) {
	for range 64 {
		if at := a.deadline(); at == 0 || at > now {
			return
		}
		t := a.timers.First()
		t.timer.Remove()
		t.markDirty()
	}
}

func (a *agenda[T]) deadline() instant {
	at, _ := a.timers.FirstRank()
	return instant(at)
}

func (t *task[T]) markDirty() {
	if t.agenda != nil && !t.dirty.Queued() {
		t.agenda.dirty.Append(&t.dirty)
	}
}

// markDirtyAt asks for a look no later than the given time, which may be none.
func (t *task[T]) markDirtyAt(at instant) {
	if t.agenda != nil && at != 0 && (!t.timer.Queued() || int64(at) < t.timer.Rank()) {
		t.agenda.timers.Set(&t.timer, int64(at))
	}
}

func (t *task[T]) end() {
	t.dirty.Remove()
	t.timer.Remove()
	t.agenda = nil
}
