package writer

import (
	"context"
	"errors"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/backoff"
)

const (
	// markWidth is how many marks an environment has in flight. Hundreds would overflow the API
	// server's queue for the host, in which its heartbeat stands too.
	markWidth = 64
	// A burst begins when a mark has to wait, and ends when only burstTail are left.
	burstTail = 8
)

var markPauses = backoff.Policy{First: 5 * time.Millisecond, Most: 500 * time.Millisecond}

// A line is one environment's marks.
type line struct {
	slots      chan struct{} // has an element for each that is in flight
	marks      int           // those, and the ones that wait
	answeredAt time.Time     // of the latest
	burst      bool
}

// Mark is an Update that a cold start waits for. It stands behind no other kind of call, sends no
// Result, and gives up at a refusal or after Timeout. The time that it stands behind marks which
// get an answer does not count. The pod has no Update in flight but a reservation, whose place it takes.
func (w *Writer) Mark(ctx context.Context, p *Pod, record backend.Record) (backend.Status, error) {
	since := time.Now()
	w.mu.Lock()
	c := p.update(record)
	p.wanted = nil
	w.mu.Unlock()
	defer func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.finish(c, Result{})
	}()
	l := w.join(record.Environment)
	defer w.leave(record.Environment, l)
	select {
	case l.slots <- struct{}{}: // those ahead give up no later than this one would
		defer func() { <-l.slots }()
	case <-ctx.Done():
		return backend.Status{}, ctx.Err()
	}
	w.mu.Lock()
	if l.answeredAt.After(since) {
		since = l.answeredAt
	}
	w.mu.Unlock()
	ctx, cancel := context.WithDeadline(ctx, since.Add(Timeout))
	defer cancel()
	for {
		status, err := w.send(ctx, c)
		w.mu.Lock()
		if Answered(err) || errors.Is(err, backend.ErrRefused) {
			l.answeredAt = time.Now()
			w.mu.Unlock()
			return status, err
		}
		c.failures++
		pause := markPauses.Pause(c.failures, w.random)
		w.mu.Unlock()
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return status, err
		}
	}
}

func (w *Writer) join(environment string) *line {
	w.mu.Lock()
	defer w.mu.Unlock()
	l := w.lines[environment]
	if l == nil {
		l = &line{slots: make(chan struct{}, markWidth)}
		w.lines[environment] = l
	}
	l.marks++
	l.burst = l.burst || l.marks > markWidth
	return l
}

func (w *Writer) leave(environment string, l *line) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch l.marks--; l.marks {
	case 0:
		delete(w.lines, environment)
	case burstTail:
		l.burst = false
		w.staff(laneKey{Create, environment})
		w.staff(laneKey{Update, environment})
	}
}

// widthOf narrows a lane to one call during its environment's burst. Marks have callers,
// and the refill and the second writes that follow them would take most of the backend.
func (w *Writer) widthOf(key laneKey) int {
	if l := w.lines[key.environment]; l != nil && l.burst && key.op != Delete {
		return 1
	}
	return width[key.op]
}
