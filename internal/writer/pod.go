package writer

import "github.com/poolmgr/poolmgr/backend"

// A Pod keeps one pod's calls in order. Nothing overtakes its create. It has one update in flight,
// on the condition of the record before, and skips those that a later one replaces. Its delete and
// its updates do not wait for each other, so that a record can say "draining" while the delete hangs.
type Pod struct {
	owner    any
	name     string
	stored   backend.Record
	wanted   *backend.Record
	labels   *backend.Labels // until they are stored
	updating *call           // the one in flight
	deletion *call           // held back until the create has ended
	creating bool
	deleted  bool // no more updates are sent, or one that is refused would be repeated for ever
}

// NewPod returns a Pod whose record is, or is about to be, the given one. Results name the owner.
func NewPod(owner any, name string, stored backend.Record) *Pod {
	return &Pod{owner: owner, name: name, stored: stored}
}

// Create starts the pod. It fills in the request's scope, name and record.
func (w *Writer) Create(p *Pod, request backend.CreateRequest) {
	w.mu.Lock()
	defer w.mu.Unlock()
	p.creating = true
	request.Scope, request.Name, request.Record = w.scope, p.name, p.stored
	w.enqueue(&call{pod: p, op: Create, create: &request, record: p.stored})
}

// Adopt is the first call for a pod that exists. It is an Update that is sent even if it changes
// nothing, since its Result says whether the pod is still to be had.
func (w *Writer) Adopt(p *Pod, record backend.Record) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.enqueue(p.update(record))
}

// Update replaces the pod's record. It takes the place of a reservation that has not ended, which
// then sends no Result.
func (w *Writer) Update(p *Pod, record backend.Record) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if p.wanted = &record; p.updating != nil && p.updating.record.State == backend.StateReserved {
		p.updating = nil
	}
	w.advance(p)
}

// Label has the pod's next Update or Mark give it labels. It needs a backend.Labeler.
func (w *Writer) Label(p *Pod, labels backend.Labels) {
	w.mu.Lock()
	defer w.mu.Unlock()
	p.labels = &labels
}

// Delete deletes the pod if the condition holds. A create that has not been sent is dropped instead.
func (w *Writer) Delete(p *Pod, when backend.Condition) {
	w.mu.Lock()
	defer w.mu.Unlock()
	p.deletion = &call{pod: p, op: Delete, when: when, record: p.stored}
	w.advance(p)
}

// Stored returns the latest record that the backend has confirmed.
func (w *Writer) Stored(p *Pod) backend.Record {
	w.mu.Lock()
	defer w.mu.Unlock()
	return p.stored
}

// update returns a call that is now the one in flight.
func (p *Pod) update(record backend.Record) *call {
	p.updating = &call{pod: p, op: Update, labels: p.labels, when: backend.Condition{Owner: p.stored.Owner, State: p.stored.State}, record: record}
	return p.updating
}

// overtaken reports whether a call is an update that a later call has made pointless.
func (w *Writer) overtaken(c *call) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return c.op == Update && (c.pod.updating != c || c.pod.deleted)
}

// advance queues the pod's calls whose turn has come.
func (w *Writer) advance(p *Pod) {
	if p.creating {
		return
	}
	if p.wanted != nil && p.updating == nil {
		if *p.wanted != p.stored {
			w.enqueue(p.update(*p.wanted))
		}
		p.wanted = nil
	}
	if p.deletion != nil {
		w.enqueue(p.deletion)
		p.deletion = nil
	}
}

func (w *Writer) unwanted(p *Pod) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return p.deletion != nil
}

func (w *Writer) finish(c *call, result Result) {
	p := c.pod
	switch {
	case c.op == Create && result.Op == Delete:
		return // it stays as it is, so nothing more is sent
	case c.op == Create:
		p.creating = false
	case c == p.updating:
		p.updating = nil
	case c.op == Delete:
		p.deleted = true
	}
	w.advance(p)
}
