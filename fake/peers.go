package fake

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/shrink"
)

var (
	errCrashed      = errors.New("this instance has crashed")
	errStreamBroken = errors.New("fake: the stream was broken")
)

// A network joins the Peers of one cluster.
type network struct {
	mu        sync.Mutex                 // guards all below, and every Peers and stream
	issued    int                        // how many addresses were given out
	listening shrink.Map[string, *Peers] // by address
	changed   signal                     // wakes dials, and Close
}

// Peers is one instance's end of a network in memory. Writes to its streams are buffered without
// limit, and never block. Its only goroutines are those that serve streams. All its methods are
// safe for concurrent use. Make one with [Backend.Peers].
//
// To make things go wrong, use [Peers.SetDelay], [Peers.SetCut], [Peers.SetCutFrom],
// [Peers.BreakStreams] and [Peers.Refuse]. The faults of the Backend do not affect it.
type Peers struct {
	net *network

	// Listen sets these, and they never change.
	contact backend.Contact
	known   func(string) bool
	serve   func(string, io.ReadWriteCloser)

	delay   time.Duration
	cut     bool
	cutFrom shrink.Map[*Peers, bool]
	down    error     // why it no longer works: it has closed or crashed
	streams []*stream // its ends of the streams that are open at either end
	calls   int       // of known and serve, in progress
}

var _ backend.Peers = (*Peers)(nil)

// Peers returns a new value for one Manager's Config.Peers. Those from connections to the same
// cluster can reach each other.
func (b *Backend) Peers() *Peers { return &Peers{net: &b.cluster().network} }

// Listen implements [backend.Peers]. The contact's address means nothing outside this cluster.
func (p *Peers) Listen(known func(key string) bool, serve func(key string, stream io.ReadWriteCloser)) (backend.Contact, error) {
	n := p.net
	n.mu.Lock()
	defer n.mu.Unlock()
	switch {
	case p.down != nil:
		return backend.Contact{}, fmt.Errorf("fake: listen for peers: %w", p.down)
	case p.contact.Key != "":
		return backend.Contact{}, errors.New("fake: Listen was called twice: call Backend.Peers once for each Manager")
	}
	n.issued++
	p.contact = backend.Contact{Address: fmt.Sprintf("peer-%d.invalid:8082", n.issued), Key: rand.Text()}
	p.known, p.serve = known, serve
	n.listening.Set(p.contact.Address, p)
	return p.contact, nil
}

// Dial implements [backend.Peers]. It takes one round trip.
func (p *Peers) Dial(ctx context.Context, to backend.Contact) (io.ReadWriteCloser, error) {
	p.net.mu.Lock()
	defer p.net.mu.Unlock()
	s, err := p.dial(ctx, to)
	if err != nil {
		return nil, fmt.Errorf("fake: dial %s: %w", to.Address, err)
	}
	return s, nil
}

func (p *Peers) dial(ctx context.Context, to backend.Contact) (*stream, error) {
	if p.down == nil && p.contact.Key == "" {
		return nil, errors.New("call Listen first")
	}
	q, err := p.reach(ctx, to.Address)
	if err != nil {
		return nil, err
	}
	if q.contact.Key != to.Key {
		return nil, errors.New("the instance there holds another key")
	}
	var accepted bool
	q.calls++
	func() {
		p.net.mu.Unlock()
		defer p.net.mu.Lock()
		accepted = q.known(p.contact.Key)
	}()
	q.endCall()
	if _, err := p.reach(ctx, to.Address); err != nil { // the answer's way back
		return nil, err
	}
	if !accepted {
		return nil, errors.New("the instance there does not know this one's key")
	}

	near, far := &stream{owner: p}, &stream{owner: q}
	near.far, far.far = far, near
	p.streams = append(p.streams, near)
	q.streams = append(q.streams, far)
	q.calls++
	go func() {
		defer func() {
			q.net.mu.Lock()
			defer q.net.mu.Unlock()
			far.close()
			q.endCall()
		}()
		q.serve(p.contact.Key, far)
	}()
	return near, nil
}

// reach waits for as long as a byte takes between p and an address, and returns who listens there.
func (p *Peers) reach(ctx context.Context, address string) (*Peers, error) {
	for start := time.Now(); ; {
		q := p.net.listening.Get(address)
		var left time.Duration
		switch {
		case p.down != nil:
			return nil, p.down
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case q == nil && !p.cut:
			return nil, errors.New("connection refused")
		case q != nil && !p.isCutFrom(q):
			if left = p.delayTo(q) - time.Since(start); left <= 0 {
				return q, nil
			}
		}
		p.net.changed.wait(&p.net.mu, left, ctx.Done())
	}
}

func (p *Peers) endCall() {
	p.calls--
	p.net.changed.wake()
}

func (p *Peers) isCutFrom(q *Peers) bool { return p.cut || q.cut || p.cutFrom.Get(q) }

func (p *Peers) delayTo(q *Peers) time.Duration { return p.delay + q.delay }

// Close implements [backend.Peers]. It is needed after [Peers.Refuse] too, and may be repeated.
func (p *Peers) Close() {
	p.net.mu.Lock()
	defer p.net.mu.Unlock()
	p.stop(net.ErrClosed)
	for _, s := range slices.Clone(p.streams) {
		s.close()
	}
	for p.calls > 0 {
		p.net.changed.wait(&p.net.mu, 0, nil)
	}
}

func (p *Peers) stop(why error) {
	p.down = why
	p.net.listening.Delete(p.contact.Address)
	p.net.changed.wake()
}

// SetDelay makes the bytes that are written from now on, to or from this instance, arrive d later.
// They stay in order. The delays of a stream's two instances add up.
func (p *Peers) SetDelay(d time.Duration) {
	p.change(func() { p.delay = max(d, 0) })
}

// SetCut cuts this instance off from all others, as a network partition does, or ends that. Bytes
// to and from it are held back with no error, and so is the news that a stream was closed. Dials
// wait until their context or the cut ends. When the cut ends, what was held is delivered, unless
// its stream has been closed.
func (p *Peers) SetCut(cut bool) {
	p.change(func() { p.cut = cut })
}

// SetCutFrom is [Peers.SetCut] for only the path between two instances, in both directions. Either
// of them can end it. It is independent of SetCut: bytes pass when neither holds them back.
func (p *Peers) SetCutFrom(other *Peers, cut bool) {
	if other.net != p.net {
		return // there is no path
	}
	p.change(func() {
		if cut {
			p.cutFrom.Set(other, true)
			other.cutFrom.Set(p, true)
		} else {
			p.cutFrom.Delete(other)
			other.cutFrom.Delete(p)
		}
	})
}

// change alters the paths to p. What has arrived by now is not affected.
func (p *Peers) change(alter func()) {
	p.net.mu.Lock()
	defer p.net.mu.Unlock()
	for _, s := range p.streams {
		for _, end := range []*stream{s, s.far} {
			end.receive()
			end.changed.wake()
		}
	}
	alter()
	p.net.changed.wake()
}

// BreakStreams ends this instance's open streams with an error, at once and at both ends, even
// across a cut. Bytes that have not been read are lost. New streams work.
func (p *Peers) BreakStreams() {
	p.net.mu.Lock()
	defer p.net.mu.Unlock()
	p.breakStreams()
}

// Refuse is [Peers.BreakStreams] for good: dials to this instance are refused at once, and its own
// fail. That is how a killed process looks. For a machine that falls silent, use [Peers.SetCut].
func (p *Peers) Refuse() {
	p.net.mu.Lock()
	defer p.net.mu.Unlock()
	p.stop(errCrashed)
	p.breakStreams()
}

func (p *Peers) breakStreams() {
	for _, s := range slices.Clone(p.streams) {
		s.end(errStreamBroken)
		s.far.end(errStreamBroken)
	}
}

// A stream is one end of a connection. Nothing carries its bytes: whoever looks at it first works
// out what has arrived.
type stream struct {
	owner *Peers
	far   *stream

	coming  []packet     // on their way here, or held back
	arrived bytes.Buffer // and not yet read
	eof     bool         // the news that the far end closed has arrived
	err     error        // why this end is over
	changed signal       // wakes Read
}

// A packet is the bytes of one Write, or the news of a Close.
type packet struct {
	due  time.Time
	data []byte
	eof  bool
}

func (s *stream) Read(b []byte) (int, error) {
	mu := &s.owner.net.mu
	mu.Lock()
	defer mu.Unlock()
	for {
		next := s.receive()
		switch {
		case s.err != nil:
			return 0, s.err
		case s.arrived.Len() > 0 || len(b) == 0:
			return s.arrived.Read(b)
		case s.eof:
			return 0, io.EOF
		}
		s.changed.wait(mu, next, nil)
	}
}

func (s *stream) Write(b []byte) (int, error) {
	s.owner.net.mu.Lock()
	defer s.owner.net.mu.Unlock()
	s.receive()
	switch {
	case s.err != nil:
		return 0, s.err
	case s.eof:
		return 0, io.ErrClosedPipe
	}
	s.send(packet{data: bytes.Clone(b)})
	return len(b), nil
}

func (s *stream) Close() error {
	s.owner.net.mu.Lock()
	defer s.owner.net.mu.Unlock()
	s.close()
	return nil
}

func (s *stream) close() {
	if s.err != nil {
		return
	}
	if s.owner.isCutFrom(s.far.owner) {
		s.far.coming = nil
	}
	s.send(packet{eof: true})
	s.end(net.ErrClosed)
}

func (s *stream) end(why error) {
	if s.err != nil {
		return
	}
	s.err, s.coming, s.arrived = why, nil, bytes.Buffer{}
	s.changed.wake()
	if s.far.err != nil { // until then, a fault at either instance must find the open end
		for _, p := range []*Peers{s.owner, s.far.owner} {
			p.streams = slices.DeleteFunc(p.streams, func(t *stream) bool { return t == s || t == s.far })
		}
	}
}

func (s *stream) send(p packet) {
	if s.far.err == nil {
		p.due = time.Now().Add(s.owner.delayTo(s.far.owner))
		s.far.coming = append(s.far.coming, p)
		s.far.changed.wake()
	}
}

// receive takes in the packets that are due. It returns how long the next one needs, or zero if
// time alone will bring none.
func (s *stream) receive() time.Duration {
	if s.owner.isCutFrom(s.far.owner) {
		return 0
	}
	for len(s.coming) > 0 {
		p := s.coming[0]
		if left := time.Until(p.due); left > 0 {
			return left
		}
		s.arrived.Write(p.data)
		s.eof = p.eof
		s.coming[0] = packet{}
		s.coming = s.coming[1:]
	}
	return 0
}

// A signal is a sync.Cond whose wait can also end with a timeout or a channel.
type signal struct{ woken chan struct{} }

// wait unlocks mu until wake is called, done is closed, or a timeout other than zero has passed.
func (s *signal) wait(mu *sync.Mutex, timeout time.Duration, done <-chan struct{}) {
	if s.woken == nil {
		s.woken = make(chan struct{})
	}
	woken := s.woken
	mu.Unlock()
	defer mu.Lock()
	var expired <-chan time.Time
	if timeout > 0 {
		expired = time.After(timeout)
	}
	select {
	case <-woken:
	case <-expired:
	case <-done:
	}
}

func (s *signal) wake() {
	if s.woken != nil {
		close(s.woken)
		s.woken = nil
	}
}
