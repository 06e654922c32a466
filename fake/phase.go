package fake

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/poolmgr/poolmgr/backend"
)

// A Start says how a new pod starts. The zero value is a pod that is Ready at once.
type Start struct {
	// Delay is how long the pod is Pending. It has no address until it is Ready.
	Delay time.Duration
	// Block, if set, is the reason for which the pod then turns Blocked instead of Ready.
	Block string
	// Fail, if set, is the reason for which the pod then turns Failed. It overrides Block.
	Fail string
}

// SetStart has f decide how each pod starts from now on. Calls of f run concurrently, with no lock
// held. Nil makes pods Ready at once.
func (b *Backend) SetStart(f func(backend.CreateRequest) Start) {
	c := b.lock()
	defer c.mu.Unlock()
	c.start = f
}

// SetPhase moves the named pod to a phase, in place of whatever its [Start] still had in store.
// Failed is a crash and frees the pod's address. Pending is a pod that has stopped being ready.
// Deleting is a pod that terminates until it is removed or deleted.
//
// It does nothing if the pod does not exist, if the phase is unknown, or if it would bring the pod
// back from Failed or Deleting.
func (b *Backend) SetPhase(name string, phase backend.Phase, reason string) {
	c := b.lock()
	defer c.mu.Unlock()
	if phase < backend.Pending || phase > backend.Deleting {
		return
	}
	for _, p := range c.named.Get(name) {
		c.move(p, phase, reason)
	}
}

// Kill makes the named pod Failed, with that cause. It does nothing if the pod does not exist, or is
// Failed or Deleting already.
func (b *Backend) Kill(pod string, cause backend.Cause) {
	reason := "the runtime was killed"
	if cause.Kind == backend.Exited {
		reason = fmt.Sprintf("the runtime exited with code %d", cause.ExitCode)
	} else if cause.Kind != "" {
		reason += ": " + string(cause.Kind)
	}
	c := b.lock()
	defer c.mu.Unlock()
	for _, p := range c.named.Get(pod) {
		if phase := p.status.Phase; phase != backend.Failed && phase != backend.Deleting {
			p.status.Cause = cause
			c.move(p, backend.Failed, reason)
		}
	}
}

// alter changes the named pod's status, and reports it.
func (b *Backend) alter(name string, change func(*backend.Status)) {
	c := b.lock()
	defer c.mu.Unlock()
	for _, p := range c.named.Get(name) {
		change(&p.status)
		c.publish(p.scope, podEvent(p.status))
	}
}

// Remove deletes the named pod behind its owner's back. It does nothing if there is none.
func (b *Backend) Remove(name string) { b.Vanish(name)() }

// Vanish is like Remove, but running watches hear of it only when reveal is called. Meanwhile the
// pod is gone for every other purpose, and its address is free.
func (b *Backend) Vanish(name string) (reveal func()) {
	c := b.lock()
	defer c.mu.Unlock()
	var unaware []*watch
	for _, p := range slices.Clone(c.named.Get(name)) {
		c.remove(p)
		for _, w := range c.watches {
			if w.followsPods(p.scope) {
				unaware = append(unaware, w)
			}
		}
	}
	return sync.OnceFunc(func() {
		defer b.lock().mu.Unlock()
		for _, w := range unaware {
			w.push(podGoneEvent(name))
		}
	})
}

// begin starts a new pod and reports it.
func (c *cluster) begin(p *pod, start Start) {
	phase, reason := backend.Ready, ""
	if start.Fail != "" {
		phase, reason = backend.Failed, start.Fail
	} else if start.Block != "" {
		phase, reason = backend.Blocked, start.Block
	}
	finish := func() {
		if p.node.silent() {
			p.postponed = func() { c.move(p, phase, reason) }
		} else {
			c.move(p, phase, reason)
		}
	}
	if start.Delay > 0 || p.node.silent() {
		c.publish(p.scope, podEvent(p.status))
	}
	if start.Delay <= 0 {
		finish()
		return
	}
	p.starting = time.AfterFunc(start.Delay, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if p.starting != nil {
			finish()
		}
	})
}

// move changes p's phase and reports it.
func (c *cluster) move(p *pod, phase backend.Phase, reason string) {
	if was := p.status.Phase; was == backend.Deleting || was == backend.Failed && phase != backend.Deleting {
		return
	}
	p.cancelStart()
	switch phase {
	case backend.Ready:
		if p.server != nil && p.status.Pod.Address == "" {
			setAddress(&p.status.Pod, p.server.address)
		} else if p.status.Pod.Address == "" {
			setAddress(&p.status.Pod, c.addresses.take())
		}
	case backend.Failed:
		c.stop(p)
	case backend.Deleting:
		c.count(p, -1)
	}
	p.status.Phase, p.status.Reason = phase, reason
	c.publish(p.scope, podEvent(p.status))
}

// stop ends p's runtime.
func (c *cluster) stop(p *pod) {
	if p.stopped {
		return
	}
	p.stopped = true
	p.wakeReaders()
	p.cancelStart()
	p.server.close()
	if address := p.status.Pod.Address; address != "" && p.server == nil {
		c.addresses.free(address)
	}
}

func (p *pod) cancelStart() {
	if p.starting != nil {
		p.starting.Stop()
		p.starting = nil
	}
}
