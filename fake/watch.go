package fake

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/poolmgr/poolmgr/backend"
)

var errBroken = errors.New("fake: the watch broke")

// An event is one call of a Watcher.
type event func(*backend.Watcher)

func podEvent(s backend.Status) event          { return func(w *backend.Watcher) { w.Pod(s) } }
func podGoneEvent(name string) event           { return func(w *backend.Watcher) { w.PodGone(name) } }
func heartbeatEvent(h backend.Heartbeat) event { return func(w *backend.Watcher) { w.Heartbeat(h) } }

// A watch is the queue of one running Watch or WatchTable call, whose goroutine delivers it.
type watch struct {
	via        *Backend
	scope      string
	table      func(backend.Table) // set if it follows the table, and not pods and heartbeats
	head, tail *delivery           // a list, so that a burst leaves no large array behind
	wake       chan struct{}
	err        error // why it has ended
}

type delivery struct {
	event event
	due   time.Time // zero without lag
	next  *delivery
}

// SetLag makes what happens from now on reach this connection's watches that much later, still in
// order. That includes a new watch's first report.
func (b *Backend) SetLag(lag time.Duration) {
	defer b.lock().mu.Unlock()
	b.lag = lag
}

// BreakWatches ends this connection's running watches with an error. The events that they have
// not delivered are lost.
func (b *Backend) BreakWatches() {
	c := b.lock()
	defer c.mu.Unlock()
	c.breakWatches(b, errBroken)
}

// Watch implements [backend.Backend].
func (b *Backend) Watch(ctx context.Context, scope string, to backend.Watcher) error {
	if to.Pod == nil || to.PodGone == nil || to.Heartbeat == nil || to.HeartbeatGone == nil || to.Synced == nil {
		return fmt.Errorf("fake: a function of the Watcher is nil: %w", backend.ErrRefused)
	}
	return b.watch(ctx, OpWatch, scope, &to, nil)
}

// watch runs a watch that reports to either to or table.
func (b *Backend) watch(ctx context.Context, op Op, scope string, to *backend.Watcher, table func(backend.Table)) error {
	err := b.call(ctx, Call{Op: op}, func() error {
		w := &watch{via: b, scope: scope, table: table, wake: make(chan struct{}, 1)}
		if err := b.reach(w.open); err != nil {
			return err
		}
		defer w.close()
		return w.deliver(ctx, to)
	})
	if err == nil {
		return errBroken // a hook dropped the cause
	}
	return err
}

// open queues all that exists, and subscribes to the rest.
func (w *watch) open(c *cluster) error {
	c.watches = append(c.watches, w)
	if w.table != nil {
		if t, ok := c.tables.Find(w.scope); ok {
			w.pushTable(t)
		}
		return nil
	}
	all := c.list(w.scope)
	for _, s := range all.pods {
		w.push(podEvent(s))
	}
	for _, h := range all.heartbeats {
		w.push(heartbeatEvent(h))
	}
	w.push(func(to *backend.Watcher) { to.Synced() })
	return nil
}

// followsPods reports whether w is told of the scope's pods and heartbeats.
func (w *watch) followsPods(scope string) bool { return w.scope == scope && w.table == nil }

func (w *watch) close() {
	c := w.via.lock()
	defer c.mu.Unlock()
	w.end(errBroken)
	c.watches = slices.DeleteFunc(c.watches, func(v *watch) bool { return v == w })
}

func (w *watch) deliver(ctx context.Context, to *backend.Watcher) error {
	for ctx.Err() == nil {
		e, wait, err := w.pop()
		if err != nil {
			return err
		}
		if e != nil {
			e(to)
			continue
		}
		var due <-chan time.Time
		if wait > 0 {
			due = time.After(wait)
		}
		select {
		case <-ctx.Done():
		case <-w.wake:
		case <-due:
		}
	}
	return ctx.Err()
}

// pop returns the next event if it is due, or else how long it will be; zero if there is none.
func (w *watch) pop() (event, time.Duration, error) {
	defer w.via.lock().mu.Unlock()
	d := w.head
	if d == nil {
		return nil, 0, w.err
	}
	if !d.due.IsZero() {
		if wait := time.Until(d.due); wait > 0 {
			return nil, wait, nil
		}
	}
	if w.head = d.next; w.head == nil {
		w.tail = nil
	}
	return d.event, 0, nil
}

func (w *watch) push(e event) {
	if w.err != nil {
		return
	}
	d := &delivery{event: e}
	if w.via.lag > 0 {
		d.due = time.Now().Add(w.via.lag)
	}
	if w.tail == nil {
		w.head = d
		w.signal()
	} else {
		w.tail.next = d
	}
	w.tail = d
}

func (w *watch) end(cause error) {
	w.head, w.tail, w.err = nil, nil, cause
	w.signal()
}

func (w *watch) signal() {
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

func (c *cluster) publish(scope string, e event) {
	for _, w := range c.watches {
		if w.followsPods(scope) {
			w.push(e)
		}
	}
}

func (c *cluster) breakWatches(via *Backend, cause error) {
	for _, w := range c.watches {
		if w.via == via {
			w.end(cause)
		}
	}
}
