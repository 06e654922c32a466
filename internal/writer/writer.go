// Package writer makes the backend calls that create, update and delete pods.
//
// It keeps each pod's calls in order, and repeats a call until it is answered. Each kind of call
// has a lane for each environment, so that nothing queues behind another kind's or another
// environment's calls, and so that reaping 100,000 pods takes neither 100,000 goroutines nor the
// whole of the backend. Only a burst of cold starts slows other calls, those of its own environment.
package writer

import (
	"container/list"
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/backoff"
)

// Timeout bounds one call.
const Timeout = 10 * time.Second

// An Op is a kind of call.
type Op int

// The kinds.
const (
	Create Op = iota
	Update
	Delete
)

func (op Op) String() string { return [...]string{"create", "update", "delete"}[op] }

// width is how many calls a lane has in flight.
var width = [...]int{Create: 32, Update: 32, Delete: 8}

var retryPauses = backoff.Policy{First: 50 * time.Millisecond, Most: 4 * time.Second}

// Answered reports whether a conditional write got an answer that repeating it would not change.
func Answered(err error) bool {
	return err == nil || errors.Is(err, backend.ErrNotFound) || errors.Is(err, backend.ErrConflict)
}

// A Result is the outcome of one call.
type Result struct {
	Owner  any // the Pod's
	Pod    string
	Op     Op
	Record backend.Record // what was to be stored
	Status backend.Status // after a successful Update
	Err    error
	// Retrying says that the call was not answered, and will be repeated. A Create never is: the
	// caller deletes the pod, which may exist, and asks for another.
	Retrying bool
}

// A Writer is safe for concurrent use. Only Mark waits.
type Writer struct {
	ctx     context.Context
	backend backend.Backend
	scope   string
	results chan Result
	workers sync.WaitGroup

	mu     sync.Mutex // guards the rest, and every Pod
	random *rand.Rand
	lanes  map[laneKey]*lane // those with work
	lines  map[string]*line  // likewise, by environment
}

type laneKey struct {
	op          Op
	environment string
}

type lane struct {
	calls   list.List // of *call
	workers int
}

type call struct {
	pod      *Pod
	op       Op
	create   *backend.CreateRequest
	labels   *backend.Labels
	when     backend.Condition
	record   backend.Record
	failures int
}

// New returns a Writer that works until the context ends.
func New(ctx context.Context, b backend.Backend, scope string, random *rand.Rand) *Writer {
	return &Writer{ctx: ctx, backend: b, scope: scope, random: random, results: make(chan Result), lanes: map[laneKey]*lane{}, lines: map[string]*line{}}
}

// Results delivers the outcome of each call. A pod's next call begins once its last result is received.
func (w *Writer) Results() <-chan Result { return w.results }

// Wait returns when the context has ended and no goroutine is left.
func (w *Writer) Wait() {
	<-w.ctx.Done()
	w.mu.Lock()
	clear(w.lanes) // and no worker starts after this lock
	w.mu.Unlock()
	w.workers.Wait()
}

func (w *Writer) enqueue(c *call) {
	if w.ctx.Err() != nil {
		return
	}
	key := laneKey{c.op, c.record.Environment}
	l := w.lanes[key]
	if l == nil {
		l = new(lane)
		w.lanes[key] = l
	}
	l.calls.PushBack(c)
	w.hire(key, l, 1)
}

// staff follows a lane's widening.
func (w *Writer) staff(key laneKey) {
	if l := w.lanes[key]; l != nil {
		w.hire(key, l, l.calls.Len())
	}
}

// hire starts up to n workers, as far as the lane's width allows.
func (w *Writer) hire(key laneKey, l *lane, n int) {
	for range min(n, w.widthOf(key)-l.workers) {
		l.workers++
		w.workers.Go(func() {
			for c := w.next(key, l); c != nil; c = w.next(key, l) {
				w.perform(c)
			}
		})
	}
}

// next returns the lane's next call, or counts its worker out.
func (w *Writer) next(key laneKey, l *lane) *call {
	w.mu.Lock()
	defer w.mu.Unlock()
	if l.calls.Len() > 0 && l.workers <= w.widthOf(key) && w.ctx.Err() == nil {
		return l.calls.Remove(l.calls.Front()).(*call)
	}
	if l.workers--; l.workers == 0 {
		delete(w.lanes, key)
	}
	return nil
}

func (w *Writer) perform(c *call) {
	result := Result{Owner: c.pod.owner, Pod: c.pod.name, Op: c.op, Record: c.record}
	if c.op == Create && w.unwanted(c.pod) {
		result.Op = Delete // it never existed, which is as good
	} else if !w.overtaken(c) {
		result.Status, result.Err = w.send(w.ctx, c)
		result.Retrying = c.op != Create && !Answered(result.Err)
	}
	if w.overtaken(c) {
		return
	}
	select {
	case w.results <- result:
	case <-w.ctx.Done():
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	if !result.Retrying {
		w.finish(c, result)
		return
	}
	c.failures++
	time.AfterFunc(retryPauses.Pause(c.failures, w.random), func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.enqueue(c)
	})
}

func (w *Writer) send(ctx context.Context, c *call) (status backend.Status, err error) {
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	switch c.op {
	case Create:
		err = w.backend.CreatePod(ctx, *c.create)
	case Update:
		request := backend.UpdateRequest{Scope: w.scope, Name: c.pod.name, If: c.when, Record: c.record}
		if c.labels != nil {
			status, err = w.backend.(backend.Labeler).LabelPod(ctx, request, *c.labels)
		} else {
			status, err = w.backend.UpdatePod(ctx, request)
		}
		if errors.Is(err, backend.ErrConflict) && c.when.State == backend.StateWarm { // a reservation that nobody waited for may have landed
			c.when.State = backend.StateReserved
			return w.send(ctx, c)
		}
		w.mu.Lock()
		if p := c.pod; err == nil && c == p.updating {
			if p.stored = c.record; c.labels != nil {
				p.labels = nil
			}
		}
		w.mu.Unlock()
	case Delete:
		err = w.backend.DeletePod(ctx, backend.DeleteRequest{Scope: w.scope, Name: c.pod.name, If: c.when})
	}
	return status, err
}
