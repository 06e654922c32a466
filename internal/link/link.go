// Package link keeps an instance's streams to its peers: it dials, accepts, reads and writes.
package link

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/backoff"
	"github.com/poolmgr/poolmgr/internal/loan"
	"github.com/poolmgr/poolmgr/internal/replica"
)

// helloPatience bounds a dial, and the wait for a stream's first message.
const helloPatience = 5 * time.Second

var (
	errSilent = errors.New("it has stopped answering")
	errGone   = errors.New("it takes part no more")
)

// An Owner hears what happens on the streams. Its lock guards the Links.
type Owner interface {
	// Lock and Unlock surround each of the other calls.
	sync.Locker
	// Opened replaces any stream that the link had, with no call of Closed.
	Opened(replica.Link)
	Received(replica.Link, loan.Message)
	Closed(replica.Link, error)
	DialFailed(peer string, err error)
}

// Links is the streams of one instance. Its methods need the Owner's lock, apart from Listen and Close.
type Links struct {
	ctx    context.Context
	peers  backend.Peers
	owner  Owner
	pauses backoff.Policy
	random *rand.Rand
	keys   sync.Map // of the peers that are known; read with no lock
	wg     sync.WaitGroup

	listening bool
	self      string
	known     map[string]*peer
	streams   map[replica.Link]*stream
	dials     uint64
}

type peer struct {
	id       string
	contact  backend.Contact
	ctx      context.Context // ends when it is forgotten
	cancel   context.CancelCauseFunc
	nudge    chan struct{}
	accepted uint64 // the number of its latest stream
}

// New returns Links that work until the context ends, and pause for at most so long between dials.
func New(ctx context.Context, peers backend.Peers, owner Owner, pause time.Duration, random *rand.Rand) *Links {
	return &Links{
		ctx: ctx, peers: peers, owner: owner, pauses: backoff.Policy{First: pause / 200, Most: pause / 2}, random: random,
		known: map[string]*peer{}, streams: map[replica.Link]*stream{},
	}
}

// Listen starts to accept streams from the peers that are known.
func (l *Links) Listen() (backend.Contact, error) {
	contact, err := l.peers.Listen(func(key string) bool { _, ok := l.keys.Load(key); return ok }, l.serve)
	l.listening = err == nil
	return contact, err
}

// Close returns when no goroutine is left. The context must have ended.
func (l *Links) Close() {
	if l.listening { // or else the Peers may be another Manager's
		l.peers.Close()
	}
	l.wg.Wait()
}

// Rename gives the instance an id, and forgets every peer.
func (l *Links) Rename(self string) {
	l.self = self
	for id := range l.known {
		l.Forget(id)
	}
}

// Meet keeps a stream open to a peer, and accepts one from it. To do so again does nothing.
func (l *Links) Meet(id string, contact backend.Contact) {
	if l.known[id] == nil && l.ctx.Err() == nil {
		p := &peer{id: id, contact: contact, nudge: make(chan struct{}, 1)}
		p.ctx, p.cancel = context.WithCancelCause(l.ctx)
		l.known[id] = p
		l.keys.Store(contact.Key, true)
		l.wg.Go(func() { l.keepDialing(p) })
	}
}

// Forget ends a peer's streams, with no call of Closed.
func (l *Links) Forget(id string) {
	p := l.known[id]
	if p == nil {
		return
	}
	p.cancel(errGone)
	delete(l.known, id)
	delete(l.streams, replica.Link{Peer: id})
	delete(l.streams, replica.Link{Peer: id, Lending: true})
	l.keys.Delete(p.contact.Key)
	for _, other := range l.known { // an instance that was taken for dead keeps its key
		l.keys.Store(other.contact.Key, true)
	}
}

// Send writes a message to a stream, or drops it if there is none. It never waits.
func (l *Links) Send(link replica.Link, m loan.Message) {
	if s := l.streams[link]; s != nil {
		s.send(&m)
	}
}

// Reset closes a stream that has gone silent.
func (l *Links) Reset(link replica.Link) {
	if s := l.streams[link]; s != nil {
		s.cancel(errSilent)
	}
}

func (l *Links) keepDialing(p *peer) {
	for failures := 1; ; failures++ {
		began := time.Now()
		ctx, cancel := context.WithTimeout(p.ctx, helloPatience)
		raw, err := l.peers.Dial(ctx, p.contact)
		if cancel(); err == nil && l.run(p, open(p.ctx, raw), nil) && time.Since(began) > l.pauses.Most {
			failures = 1
		}
		l.owner.Lock()
		if err != nil && p.ctx.Err() == nil {
			l.owner.DialFailed(p.id, err)
		}
		pause := l.pauses.Pause(failures, l.random)
		l.owner.Unlock()
		select {
		case <-p.ctx.Done():
			return
		case <-p.nudge:
		case <-time.After(pause):
		}
	}
}

// serve runs an accepted stream, if its Hello comes from the instance that published the key.
func (l *Links) serve(key string, raw io.ReadWriteCloser) {
	s := open(l.ctx, raw)
	timer := time.AfterFunc(helloPatience, func() { s.cancel(errSilent) })
	hello, err := s.read()
	timer.Stop()
	l.owner.Lock()
	p := l.known[hello.Instance]
	ok := err == nil && hello.Kind == loan.Hello && hello.Term == loan.Version && hello.Text == l.self && p != nil && p.contact.Key == key
	l.owner.Unlock()
	if !ok {
		s.end()
		return
	}
	select {
	case p.nudge <- struct{}{}: // it knows this instance now, so a dial will get through
	default:
	}
	defer context.AfterFunc(p.ctx, func() { s.cancel(errGone) })()
	l.run(p, s, &hello)
}

// run passes a stream's messages to the Owner until it ends, and reports whether there were any.
// One that was dialed has no Hello yet.
func (l *Links) run(p *peer, s *stream, hello *loan.Message) (spoke bool) {
	link := replica.Link{Peer: p.id, Lending: hello != nil}
	l.owner.Lock()
	if hello == nil {
		l.dials++
		hello = &loan.Message{Kind: loan.Hello, Instance: l.self, Text: p.id, Term: loan.Version, ID: l.dials}
		s.send(hello)
	}
	if p.ctx.Err() == nil && (!link.Lending || hello.ID > p.accepted) { // a late Hello must not replace a newer one
		if l.Reset(link); link.Lending {
			p.accepted = hello.ID
		}
		l.streams[link] = s
		l.owner.Opened(link)
	}
	var err error
	for l.streams[link] == s && err == nil {
		l.owner.Unlock()
		var m loan.Message
		m, err = s.read()
		l.owner.Lock()
		if err == nil && l.streams[link] == s {
			spoke = true
			l.owner.Received(link, m)
		}
	}
	if s.cancel(err); l.streams[link] == s {
		delete(l.streams, link)
		l.owner.Closed(link, fmt.Errorf("the stream ended: %w", context.Cause(s.ctx)))
	}
	l.owner.Unlock()
	s.end()
	return spoke
}
