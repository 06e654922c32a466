package scope

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/identity"
	"github.com/poolmgr/poolmgr/internal/seeded"
)

const tick = 250 * time.Millisecond

var (
	errDown  = errors.New("the backend cannot be reached")
	sessions = []Session{{Name: "a", Version: "1", Environment: "env"}, {Name: "b", Version: "1", Environment: "env"}, {Name: "c", Version: "1", Environment: "env"}}
)

// A world is a store, the instances that share it, and the truth about them.
type world struct {
	t          *testing.T
	random     *rand.Rand
	now        time.Duration
	heartbeats map[string]backend.Heartbeat
	pods       map[string]backend.Status
	running    []*instance
	named      int
	calm       bool

	settings map[string]format.Heartbeat
	wroteAt  map[beat]time.Duration
	diedAt   map[string]time.Duration // when the store first said so
	steps    []string
}

type beat struct {
	id string
	n  int64
}

// An instance drives a Member and a View as a Manager does.
type instance struct {
	*world
	member    *Member
	view      *View
	own       format.Heartbeat
	bornAt    time.Duration
	beatAt    time.Duration
	downUntil time.Duration
	lag       time.Duration
	watching  bool
	inbox     []delivery // from the watch, in order
	answers   []func()
	wantRoom  []*Pod

	synced    bool
	troubleAt time.Duration
	seenAt    map[beat]time.Duration
	inherits  map[string]bool // the peers that the first listing told it about
	waiting   map[Session]bool
}

type delivery struct {
	at time.Duration
	do func()
}

func newWorld(t *testing.T, random *rand.Rand) *world {
	return &world{
		t: t, random: random, now: time.Hour, heartbeats: map[string]backend.Heartbeat{}, pods: map[string]backend.Status{},
		settings: map[string]format.Heartbeat{}, wroteAt: map[beat]time.Duration{}, diedAt: map[string]time.Duration{},
	}
}

func (w *world) start(handover bool) *instance {
	own := format.Heartbeat{
		HeartbeatTimeout: seeded.Pick(w.random, 3*time.Second, 6*time.Second), MaxFunctionTimeout: seeded.Pick(w.random, 10*time.Second, 25*time.Second), Handover: handover,
	}
	in := &instance{world: w, own: own, bornAt: w.now, seenAt: map[beat]time.Duration{}, inherits: map[string]bool{}, waiting: map[Session]bool{}}
	in.member = NewMember(own.HeartbeatTimeout, w.random)
	in.view = NewView(in.member, own)
	w.running = append(w.running, in)
	return in
}

// clock is the instance's own, which has nothing in common with another's.
func (in *instance) clock() time.Duration { return in.now - in.bornAt + 1 }

func (in *instance) down() bool { return in.now < in.downUntil }

func (in *instance) crash() {
	in.running = slices.DeleteFunc(in.running, func(other *instance) bool { return other == in })
}

func (in *instance) send(do func()) {
	if in.watching {
		in.inbox = append(in.inbox, delivery{in.now + in.lag, do})
	}
}

func (in *instance) sendHeartbeat(h backend.Heartbeat) {
	in.send(func() {
		b := beat{h.Instance, h.Beat}
		if in.seenAt[b] == 0 {
			in.seenAt[b] = in.now
		}
		if in.seenAt[beat{h.Instance, h.Beat - 1}] != 0 {
			delete(in.inherits, h.Instance)
		}
		if !in.synced {
			for id := range format.DecodeHeartbeat(h.Details, in.own).Waited {
				in.inherits[id] = true
			}
		}
		in.view.SawHeartbeat(in.clock(), h)
	})
}

func (in *instance) sendPod(s backend.Status) {
	in.send(func() {
		if s.Record.Owner == in.member.ID() {
			in.view.PodGone(s.Pod.Name)
		} else {
			in.view.SawPod(s)
		}
	})
}

func (w *world) putHeartbeat(h backend.Heartbeat) {
	if w.heartbeats[h.Instance] = h; h.Dead && w.diedAt[h.Instance] == 0 {
		w.diedAt[h.Instance] = w.now
	}
	if b := (beat{h.Instance, h.Beat}); w.wroteAt[b] == 0 {
		w.wroteAt[b] = w.now
	}
	for _, in := range w.running {
		in.sendHeartbeat(h)
	}
}

func (w *world) putPod(s backend.Status) {
	w.pods[s.Pod.Name] = s
	for _, in := range w.running {
		in.sendPod(s)
	}
}

func (w *world) deletePod(name string) {
	delete(w.pods, name)
	for _, in := range w.running {
		in.send(func() { in.view.PodGone(name) })
	}
}

func (w *world) podsOf(id string) (pods []backend.Status) {
	for _, name := range slices.Sorted(maps.Keys(w.pods)) {
		if id == "" || w.pods[name].Record.Owner == id {
			pods = append(pods, w.pods[name])
		}
	}
	return pods
}

func (in *instance) alive() bool { return in.member.Joined() && in.diedAt[in.member.ID()] == 0 }

func (in *instance) createPod() {
	in.named++
	record := backend.Record{Owner: in.member.ID(), State: backend.StateWarm, Environment: "env"}
	if in.random.IntN(4) > 0 {
		record.Function, record.Version = seeded.Pick(in.random, sessions...).Name, "1"
		record.State = seeded.Pick(in.random, backend.StateServing, backend.StateServing, backend.StateSpecializing, backend.StateDraining)
		record.Details = seeded.Pick(in.random, format.Pod{Mode: format.Stateful}.Encode(), format.Pod{Mode: format.Stateful}.Encode(),
			format.Pod{Mode: "shared"}.Encode(), format.Pod{Mode: "shared", Concurrency: 1}.Encode(), `{"format":2}`)
	}
	in.putPod(backend.Status{Pod: backend.Pod{Name: fmt.Sprint("pod", in.named), Address: "address"}, Record: record, Phase: backend.Ready})
}

// offerAll begins a handover.
func (in *instance) offerAll() {
	in.own.Closing, in.beatAt = true, 0
	for _, s := range in.podsOf(in.member.ID()) {
		s.Record.State = backend.StateOffered
		in.putPod(s)
	}
}

func (in *instance) heartbeat() {
	id, details := in.member.ID(), in.own
	if in.member.Joined() && !in.alive() && !in.down() {
		in.member.Expel()
		in.own.Closing, in.watching, in.inbox = false, false, nil // a new listing shows the pods that were its own
		in.view.Rewatch()
		return
	}
	var err error
	if _, failing := in.member.Err(); in.down() || failing != nil {
		in.troubleAt = in.now
		clear(in.inherits)
	}
	if n := in.member.NextBeat(); in.down() {
		err = errDown
	} else {
		details.Waited, in.settings[id] = in.view.Waits(in.clock()), in.own
		in.putHeartbeat(backend.Heartbeat{Instance: id, Beat: n, Details: details.Encode()})
	}
	in.beatAt = in.member.Beaten(in.clock(), in.clock(), err)
}

func (in *instance) watch() {
	in.watching = true
	for _, id := range slices.Sorted(maps.Keys(in.heartbeats)) {
		in.sendHeartbeat(in.heartbeats[id])
	}
	for _, s := range in.podsOf("") {
		in.sendPod(s)
	}
	in.send(func() {
		if in.synced {
			clear(in.inherits)
		}
		in.synced, in.troubleAt = true, in.now
		in.view.Synced(in.clock())
	})
}

func (in *instance) breakWatch() {
	in.watching, in.inbox = false, nil
	in.view.Rewatch()
}

func (w *world) pass(d time.Duration) {
	for end := w.now + d; w.now < end; {
		w.now += tick
		for _, in := range w.running {
			in.work()
		}
	}
}

func (in *instance) work() {
	if in.clock() >= in.beatAt {
		in.heartbeat()
	}
	if !in.watching && !in.down() && in.member.Joined() {
		in.watch()
	}
	for len(in.inbox) > 0 && in.inbox[0].at <= in.now && !in.down() {
		in.inbox[0].do()
		in.inbox = in.inbox[1:]
	}
	answers := in.answers
	in.answers = nil
	for _, answer := range answers {
		answer()
	}
	if len(in.wantRoom) > 0 && in.view.active(in.clock()) && in.random.IntN(4) == 0 {
		in.decide(in.wantRoom[0])
	}
	for n := 0; ; n++ {
		step, ok := in.view.Next(in.clock())
		if !ok {
			break
		} else if n > 10000 {
			in.t.Fatal("the steps do not end")
		}
		in.take(step)
	}
	if at, ok := in.view.Deadline(in.clock()); ok && at <= in.clock() {
		in.t.Fatalf("there is no step at %v, yet the deadline is %v", in.clock(), at)
	}
	if s := seeded.Pick(in.random, sessions...); !in.calm && !in.waiting[s] {
		in.ask(s)
	}
}

func (in *instance) ask(s Session) {
	p, wait := in.view.Elsewhere(s, in.clock())
	if in.waiting[s] = wait; p != nil {
		in.steps = append(in.steps, "elsewhere "+p.Status.Pod.Name)
	}
}

func (in *instance) take(step Step) {
	switch {
	case step.Session != nil:
		in.steps = append(in.steps, "session "+step.Session.Name)
		if in.waiting[*step.Session] {
			in.ask(*step.Session)
		}
	case step.Pod != nil:
		in.steps = append(in.steps, "pod "+step.Pod.Status.Pod.Name)
		in.decide(step.Pod)
	case step.MarkDead != nil:
		in.steps = append(in.steps, "mark "+step.MarkDead.Instance)
		in.checkSuspicion(beat{step.MarkDead.Instance, step.MarkDead.Beat})
		in.answers = append(in.answers, func() { in.view.Called(in.clock(), step, in.markDead(*step.MarkDead)) })
	default:
		id := step.DeleteHeartbeat.Instance
		if in.steps = append(in.steps, "forget "+id); in.diedAt[id] == 0 {
			in.t.Fatalf("the heartbeat of %s, which is alive, is to be deleted", id)
		}
		in.answers = append(in.answers, func() { in.view.Called(in.clock(), step, in.deleteHeartbeat(id)) })
	}
}

func (in *instance) checkSuspicion(b beat) {
	if b.n == 0 {
		return // it only asks whether there is a heartbeat
	}
	timeout := in.settings[b.id].HeartbeatTimeout
	if silent := in.now - in.wroteAt[b]; silent < timeout {
		in.t.Fatalf("%s is to be marked dead %v after its beat, with a timeout of %v", b.id, silent, timeout)
	}
	if watched := in.now - max(in.seenAt[b], in.troubleAt); watched < timeout && !in.inherits[b.id] {
		in.t.Fatalf("%s is to be marked dead after %v with no trouble, with a timeout of %v", b.id, watched, timeout)
	}
}

func (in *instance) markDead(h backend.Heartbeat) error {
	stored, ok := in.heartbeats[h.Instance]
	switch {
	case in.down():
		return errDown
	case !ok:
		return backend.ErrNotFound
	case !stored.Dead && stored.Beat != h.Beat:
		return backend.ErrConflict
	}
	stored.Dead = true
	in.putHeartbeat(stored)
	return nil
}

func (in *instance) deleteHeartbeat(id string) error {
	switch _, ok := in.heartbeats[id]; {
	case in.down():
		return errDown
	case !ok:
		return backend.ErrNotFound
	case len(in.podsOf(id)) > 0:
		return backend.ErrConflict
	}
	delete(in.heartbeats, id)
	for _, other := range in.running {
		other.send(func() { other.view.HeartbeatGone(id) })
	}
	return nil
}

// decide checks a verdict against the truth, and follows it. Room and interest are left to chance.
func (in *instance) decide(p *Pod) {
	in.wantRoom = slices.DeleteFunc(in.wantRoom, func(other *Pod) bool { return other == p })
	verdict, record := in.view.Verdict(p, in.clock()), p.Status.Record
	diedAt, offered := in.diedAt[record.Owner], record.State == backend.StateOffered
	overAt := diedAt + in.settings[record.Owner].MaxFunctionTimeout
	switch current := in.pods[p.Status.Pod.Name].Record == record; {
	case !current: // the write's condition stops it
	case diedAt == 0 && (verdict.Delete || verdict.Abandoned || verdict.Adopt && !offered):
		in.t.Fatalf("%+v for %+v, whose owner is alive", verdict, record)
	case verdict.Delete && record.Function != "" && in.now < overAt:
		in.t.Fatalf("%+v is to be deleted %v before its requests are surely over", record, overAt-in.now)
	case verdict.Adopt && (!in.own.Handover || record.Details == `{"format":2}`):
		in.t.Fatalf("%+v is to be adopted, with Handover %v", record, in.own.Handover)
	case verdict.Adopt && !offered && (record.State != backend.StateServing || p.Details.Concurrency != 0 || verdict.BusyUntil-in.clock() < overAt-in.now):
		in.t.Fatalf("%+v for %+v, which was not offered", verdict, record)
	}
	switch chance := in.random.IntN(3); {
	case verdict.Adopt && chance == 0:
		in.write(p, true)
	case verdict.Delete:
		in.write(p, false)
	case verdict.Adopt:
		if in.view.Park(p, chance == 1); chance == 1 {
			in.wantRoom = append(in.wantRoom, p)
		}
	}
}

func (in *instance) write(p *Pod, adopt bool) {
	in.view.Writing(p)
	name, basis, id := p.Status.Pod.Name, p.Status.Record, in.member.ID()
	var answer func()
	answer = func() {
		var err error
		switch s, ok := in.pods[name]; {
		case in.down():
			in.answers = append(in.answers, answer)
			return
		case !ok:
			err = backend.ErrNotFound
		case s.Record != basis:
			err = backend.ErrConflict
		case adopt && in.diedAt[id] == 0:
			s.Record.Owner, s.Record.State = id, backend.StateServing
			in.putPod(s)
		default:
			in.deletePod(name)
		}
		in.view.Written(p, basis, err)
	}
	in.answers = append(in.answers, answer)
}

// storm has instances come, go and suffer for a while.
func (w *world) storm() {
	for range 80 {
		if len(w.running) == 0 || len(w.running) < 4 && w.random.IntN(5) == 0 {
			w.start(w.random.IntN(4) > 0)
		}
		switch in, event := seeded.Pick(w.random, w.running...), w.random.IntN(14); {
		case event == 0:
			in.crash()
		case event == 1:
			in.downUntil = w.now + seeded.UpTo(w.random, 9*time.Second)
		case event == 2:
			in.breakWatch()
		case event == 3:
			in.lag = seeded.Pick(w.random, 0, 0, time.Second, 7*time.Second)
		case event == 4:
			in.view.Reconsider("env")
		case event == 5:
			in.view.Evict(identity.Selection{Name: seeded.Pick(w.random, sessions...).Name})
		case !in.alive() || in.down():
		case in.own.Closing:
			h := w.heartbeats[in.member.ID()]
			h.Dead = true
			w.putHeartbeat(h)
			in.crash()
		case event == 6:
			in.offerAll()
		default:
			in.createPod()
		}
		w.pass(seeded.UpTo(w.random, time.Second))
	}
}
