package poolmgr

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/replica"
)

var errNoAnswer = errors.New("it does not answer")

// roster follows the heartbeats of the other instances that have Config.Peers.
type roster struct {
	*replicas
	contact backend.Contact // this instance's
	peers   map[string]*peer
	died    map[string]instant // those whose pods may still be on loan
	// The largest that any has had, this one included.
	maxFunctionTimeout, heartbeatTimeout time.Duration
}

type peer struct {
	contact     backend.Contact
	trouble     error // why its latest stream ended or did not open
	unreachable bool  // as last logged
}

func newRoster(r *replicas) *roster {
	return &roster{
		replicas: r, peers: map[string]*peer{}, died: map[string]instant{},
		maxFunctionTimeout: r.m.cfg.MaxFunctionTimeout, heartbeatTimeout: r.m.cfg.HeartbeatTimeout,
	}
}

func (r *roster) listen() (err error) {
	if r.contact, err = r.links.Listen(); err != nil {
		return fmt.Errorf("Config.Peers: %w", err)
	}
	return nil
}

// longest is how long a pod may run a borrower's requests once it is recorded as draining, or its owner is dead.
func (r *roster) longest() time.Duration {
	return min(r.maxFunctionTimeout+r.heartbeatTimeout, format.Longest)
}

// read returns what a heartbeat says, and whether its instance is alive and takes part.
func (r *roster) read(h backend.Heartbeat) (replica.Member, format.Heartbeat, bool) {
	d := format.DecodeHeartbeat(h.Details, format.Heartbeat{HeartbeatTimeout: r.heartbeatTimeout})
	if before := r.longest(); d.Peers != nil {
		r.maxFunctionTimeout = max(r.maxFunctionTimeout, min(d.Peers.MaxFunctionTimeout, format.Longest))
		if r.heartbeatTimeout = max(r.heartbeatTimeout, d.HeartbeatTimeout); r.longest() != before {
			r.m.presence.beatNow()
		}
	}
	return replica.Member{ID: h.Instance, Beat: h.Beat, Closing: d.Closing}, d, d.Peers != nil && !h.Dead
}

func (r *roster) saw(h backend.Heartbeat) {
	member, details, takesPart := r.read(h)
	switch {
	case h.Instance == r.m.presence.member.ID():
	case !takesPart || !r.m.leftovers.view.Alive(h.Instance):
		r.gone(h.Instance, details.Left)
	default:
		if r.node.Saw(member); r.peers[h.Instance] == nil {
			r.peers[h.Instance] = &peer{contact: backend.Contact{Address: details.Peers.Address, Key: details.Peers.Key}}
			r.m.report.log(slog.LevelInfo, "a peer has joined", "instance", h.Instance, "address", details.Peers.Address)
			r.connect()
		}
	}
}

// connect keeps streams open to every peer, once the Node is ready for that.
func (r *roster) connect() {
	for id, p := range r.peers {
		if r.node.Ready() {
			r.links.Meet(id, p.contact)
		}
	}
}

// review forgets the peers that the scope's view has given up on.
func (r *roster) review() {
	for id := range r.peers {
		if !r.m.leftovers.view.Alive(id) {
			r.gone(id, false)
		}
	}
}

func (r *roster) gone(id string, clear bool) {
	if r.peers[id] == nil {
		return
	}
	r.m.report.log(slog.LevelInfo, "a peer has gone", "instance", id, "closed", clear)
	delete(r.peers, id)
	r.died[id] = r.m.now
	r.node.Gone(id, clear)
	r.links.Forget(id)
	r.broken(replica.Link{Peer: id})
	r.broken(replica.Link{Peer: id, Lending: true})
	r.catalog.forget(id)
}

func (r *roster) failed(id string, err error) {
	if p := r.peers[id]; p != nil {
		p.trouble = err
	}
}

func (r *roster) tick() {
	if r.left { // its peers refuse it from now on
		return
	}
	for id, p := range r.peers {
		was := p.unreachable
		if p.unreachable = r.node.Borrower.Unreachable(id); p.unreachable {
			r.m.report.warn("a peer cannot be reached; does a NetworkPolicy or a firewall block its port?", "",
				"instance", id, "address", p.contact.Address, "error", cmp.Or(p.trouble, errNoAnswer))
		} else if was {
			r.m.report.log(slog.LevelInfo, "a peer can be reached again", "instance", id, "address", p.contact.Address)
		}
	}
	// A pod that nobody has taken from a dead owner by now may be deleted by an instance with no Peers.
	for id, at := range r.died {
		if r.m.now >= at+r.heartbeatTimeout-r.interval {
			delete(r.died, id)
			for p := range r.m.leftovers.view.Owned(id) {
				r.callers.stopPod(p.Status.Pod.Name)
			}
		}
	}
}

// name describes an instance for an error.
func (r *roster) name(id string) string {
	if p := r.peers[id]; p != nil {
		return "instance " + id + " at " + p.contact.Address
	}
	return "instance " + id
}

func (r *roster) stats() (stats []PeerStats) {
	table := r.node.Keeper.Table()
	for _, member := range r.node.Members() {
		p := r.peers[member.ID]
		s := PeerStats{Instance: member.ID, Address: p.contact.Address, Shards: table.Held(member.ID)}
		if r.node.Borrower.Unreachable(member.ID) {
			s.Unreachable = cmp.Or(p.trouble, errNoAnswer).Error()
		}
		stats = append(stats, s)
	}
	return stats
}
