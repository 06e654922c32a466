package proxy

import (
	"slices"
	"sync"
	"time"
)

const (
	// maxIdle is less than common servers keep an idle connection, which is 2 seconds or more. A
	// request that crossed the server's goodbye on the wire could not be sent again.
	maxIdle = time.Second
	// minTrial is long enough for the news that a pod has closed a connection to arrive.
	minTrial = 100 * time.Millisecond
	// doubtFor is how long a pod that is not called stays in doubt.
	doubtFor = 10 * time.Minute
)

// A connPool keeps idle connections. It has no limit on their number: there are never more than
// were in use at once a moment ago. The zero value is ready.
//
// Some runtimes close each connection after one answer, and do not say so. A pod that has done that
// is in doubt: its connections are reused only after a trial of staying open, until one answers twice.
type connPool struct {
	mu       sync.Mutex
	idle     map[podKey][]*conn // oldest first
	doubts   map[podKey]doubt
	sweeping bool // a sweep is due
}

type doubt struct {
	trial time.Duration
	since time.Time
}

// take returns a connection to the pod that is still sound, or nil.
func (p *connPool) take(pod podKey) *conn {
	for {
		c := p.next(pod)
		if c == nil {
			return nil
		}
		if c.idled = time.Since(c.idleSince); c.idled < maxIdle && c.client.Available() > 0 && c.client.InFlight() == 0 {
			return c
		}
		c.idled = 0 // no request was lost to it
		p.drop(c)
	}
}

// next removes the pod's most recently used connection, or the oldest if that has stood its trial.
func (p *connPool) next(pod podKey) *conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	idle := p.idle[pod]
	i := len(idle) - 1
	if d, doubted := p.doubts[pod]; doubted && i >= 0 {
		if i = 0; time.Since(idle[0].idleSince) < d.trial {
			return nil
		}
	}
	if i < 0 {
		return nil
	}
	c := idle[i]
	p.idle[pod] = slices.Delete(idle, i, i+1)
	return c
}

// put keeps a connection whose exchange has ended well.
func (p *connPool) put(c *conn) {
	c.wrote.Store(false)
	c.broke.Store(false)
	c.idleSince = time.Now()
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.answers > 1 {
		delete(p.doubts, c.pod)
	}
	p.prepare()
	p.idle[c.pod] = append(p.idle[c.pod], c)
}

// drop closes a connection, and learns from it if the pod did so first.
func (p *connPool) drop(c *conn) {
	if c.answers == 1 && c.hungUp.Load() {
		p.mu.Lock()
		p.prepare()
		trial := minTrial
		if d, doubted := p.doubts[c.pod]; doubted {
			trial = max(d.trial, 2*c.idled) // longer, if a request was lost despite it
		}
		p.doubts[c.pod] = doubt{trial, time.Now()}
		p.mu.Unlock()
	}
	c.Close()
	c.client.Close() // which ends its goroutines
}

// prepare readies the pool to hold something. It needs the lock.
func (p *connPool) prepare() {
	if !p.sweeping {
		p.idle, p.doubts, p.sweeping = map[podKey][]*conn{}, map[podKey]doubt{}, true
		time.AfterFunc(maxIdle, p.sweep)
	}
}

// sweep drops what is too old, and comes back while anything is left.
func (p *connPool) sweep() {
	var old []*conn
	p.mu.Lock()
	for pod, idle := range p.idle {
		n := 0
		for n < len(idle) && time.Since(idle[n].idleSince) >= maxIdle {
			n++
		}
		old = append(old, idle[:n]...)
		if p.idle[pod] = slices.Delete(idle, 0, n); n == len(idle) {
			delete(p.idle, pod)
		}
	}
	for pod, d := range p.doubts {
		if time.Since(d.since) >= doubtFor {
			delete(p.doubts, pod)
		}
	}
	if p.sweeping = len(p.idle)+len(p.doubts) > 0; p.sweeping {
		time.AfterFunc(maxIdle, p.sweep)
	}
	p.mu.Unlock()
	for _, c := range old {
		p.drop(c)
	}
}
