package poolmgr_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/loan"
	"github.com/poolmgr/poolmgr/internal/seeded"
	"github.com/poolmgr/poolmgr/internal/shard"
)

// This file is what reaches a replica's port and is no sound replica. Package peers tests the handshake.

// A puppet has a key and a heartbeat, and says only what the test has it say.
type puppet struct {
	w         *world
	peers     *fake.Peers
	heartbeat backend.Heartbeat
	accepted  chan io.ReadWriteCloser
}

func (w *world) puppet(scope string) *puppet {
	p := &puppet{w: w, peers: w.cluster.Peers(), accepted: make(chan io.ReadWriteCloser, 1)}
	contact, err := p.peers.Listen(func(string) bool { return true }, func(_ string, stream io.ReadWriteCloser) {
		select {
		case p.accepted <- stream:
			_, _ = io.Copy(io.Discard, stream)
		default:
		}
	})
	must(w, err)
	details := format.Heartbeat{Peers: &format.Peers{Address: contact.Address, Key: contact.Key}, Closing: true}
	p.heartbeat = backend.Heartbeat{Scope: scope, Instance: "puppet", Beat: 1, Details: details.Encode()}
	must(w, w.cluster.CreateHeartbeat(w.Context(), p.heartbeat))
	pass(0)
	return p
}

func (p *puppet) end() {
	p.peers.Close()
	_ = p.w.cluster.DeleteHeartbeat(p.w.Context(), p.heartbeat)
}

func (p *puppet) dial(m *instance) (io.ReadWriteCloser, error) {
	for _, h := range p.w.cluster.Heartbeats() {
		if peers := format.DecodeHeartbeat(h.Details, format.Heartbeat{}).Peers; h.Instance == m.id() {
			return p.peers.Dial(p.w.Context(), backend.Contact{Address: peers.Address, Key: peers.Key})
		}
	}
	return nil, errInjected
}

func frame(m loan.Message) []byte {
	b := m.Append(nil)
	return append(binary.BigEndian.AppendUint32(nil, uint32(len(b))), b...)
}

func hello(from, to string, version int64) []byte {
	return frame(loan.Message{Kind: loan.Hello, Instance: from, Text: to, Term: version, ID: 1})
}

func TestAReplicaOfAnotherScopeGetsNoStream(t *testing.T) {
	inWorld(t, func(w *world) {
		m, p := w.replica(poolmgr.Config{}), w.puppet("other")
		defer p.end()
		if _, err := p.dial(m); err == nil || len(m.Stats().Peers) > 0 {
			t.Errorf("the dial got %v, and the peers are %v", err, m.Stats().Peers)
		}
	})
}

func TestAStreamThatBreaksTheProtocolIsClosedAndHarmsNothing(t *testing.T) {
	for name, c := range map[string]struct {
		say     func(self, other string) []byte
		greeted bool
	}{
		"silence":                 {say: func(_, _ string) []byte { return nil }},
		"no hello":                {say: func(_, _ string) []byte { return frame(loan.Message{Kind: loan.Ping}) }},
		"another's name":          {say: func(self, other string) []byte { return hello(other, self, loan.Version) }},
		"a hello to someone else": {say: func(_, other string) []byte { return hello("puppet", other, loan.Version) }},
		"another version":         {say: func(self, _ string) []byte { return hello("puppet", self, loan.Version+1) }},
		"an oversized message":    {func(self, _ string) []byte { return append(hello("puppet", self, loan.Version), 0x7f, 0, 0, 0) }, true},
		"a malformed message":     {func(self, _ string) []byte { return append(hello("puppet", self, loan.Version), 0, 0, 0, 1, 0xff) }, true},
		"an incomplete message": {func(self, _ string) []byte {
			return append(hello("puppet", self, loan.Version), frame(loan.Message{Kind: loan.Ask})...)
		}, true},
	} {
		inSubworld(t, name, func(w *world) {
			a, b, _ := w.trio(poolmgr.Config{Logger: unlogged})
			f, p := a.homed(limited("f", 1, 1)), w.puppet("default")
			defer p.end()
			pod := b.call(f)
			stream, err := p.dial(a)
			must(w, err)
			_, err = stream.Write(c.say(a.id(), b.id()))
			must(w, err)
			var heard []byte
			between(w, "the stream's life", timed(func() { heard, _ = io.ReadAll(stream) }), 0, 5*time.Second)
			if len(heard) > 0 && !c.greeted {
				w.Errorf("it was told %q", heard)
			}
			equal(w, "pod", b.atOnce(f), pod)
		})
	}
}

// A peer is trusted, but one of a later release, or with a bug, must not bring the others down.
func TestNoMessageOfAPeersMakesAReplicaPanicOrLeakAPod(t *testing.T) {
	seeded.Run(t, 10, func(t *testing.T, random *rand.Rand) {
		inWorld(t, func(w *world) {
			m, p := w.replica(poolmgr.Config{Logger: unlogged}), w.puppet("default")
			defer p.end()
			dialed, err := p.dial(m)
			must(w, err)
			_, err = dialed.Write(hello("puppet", m.id(), loan.Version))
			must(w, err)
			streams, pods := []io.Writer{dialed, <-p.accepted}, []string{"none", m.call(fn("f0")), m.call(limited("f1", 1, 2))}
			w.onLoad(func(context.Context, backend.Pod, poolmgr.Function) error { return errInjected }) // it may name any pod
			for range 1000 {
				f := &loan.Function{Concurrency: random.IntN(3) - 1, MaxPods: random.IntN(3), Mode: random.IntN(4)}
				f.Name, f.Environment = fmt.Sprint("f", random.IntN(3)), seeded.Pick(random, "env", "env", "other", "")
				message := loan.Message{
					Kind: seeded.Pick(random, loan.Hello, loan.Survey, loan.Ping) + loan.Kind(random.IntN(15)), Function: f, Failure: seeded.Pick(random, nil, &loan.Failure{}),
					Shard: seeded.Pick(random, shard.Of(f.Name), loan.Own), Term: random.Int64N(2), ID: random.Uint64N(8), Count: random.IntN(3),
					Pod: &loan.Pod{Name: seeded.Pick(random, append(pods, w.pods("")...)...)}, Text: seeded.Pick(random, "", "env"),
					Standing: random.IntN(2) == 0, Declined: random.IntN(2) == 0, Stopped: random.IntN(2) == 0, Discard: random.IntN(9) == 0, All: random.IntN(2) == 0,
				}
				if message.Valid() {
					_, _ = seeded.Pick(random, streams...).Write(frame(message))
				}
			}
			p.end()
			pass(10 * time.Minute)
			w.onLoad(nil)
			m.call(fn("new"))
		})
	})
}
