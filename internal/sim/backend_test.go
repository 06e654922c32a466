package sim

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

// This file is the unreliable road between an instance and the cluster. A write and the entry in
// the world's account are made under one lock, so the account is exact.

var (
	errDropped = errors.New("the request was dropped")
	errLost    = errors.New("the reply was lost")
	errOutage  = errors.New("outage")
	// A crashed instance's Manager gives up soonest on this.
	errCrashed = fmt.Errorf("crashed: %w, %w", backend.ErrNotFound, backend.ErrRefused)
)

const (
	latestLanding = 12 * time.Second
	// tooManyCalls is far more than any seed needs. It ends a retry loop that lets no time pass.
	tooManyCalls = 20_000
)

// A write is one call that would change the cluster.
type write struct {
	op          fake.Op
	scope, name string
	detail      any
	land        func(late bool) error
}

// send takes a write to the cluster and its reply back, if luck allows.
func (in *instance) send(ctx context.Context, wr write) error {
	if in.closed {
		in.violate(5, "%v called %s after Close had returned", in, wr.op)
	}
	if wr.scope != scope {
		in.violate(6, "%v called %s in scope %q", in, wr.op, wr.scope)
	}
	if in.backendCalls++; in.backendCalls > tooManyCalls {
		in.violate(7, "the instances have made %d calls, lately %s of %s by %v", in.backendCalls, wr.op, wr.name, in)
		in.pause(ctx, time.Second)
		in.crashed = true // so that the seed ends
	}
	err := in.travel(ctx, wr)
	if !in.awake() {
		return errCrashed
	}
	if err != nil && !isAny(err, backend.ErrNotFound, backend.ErrConflict) {
		in.log("%v %s %s fails: %v", in, wr.op, wr.name, err)
	}
	return err
}

func (in *instance) travel(ctx context.Context, wr write) error {
	land := func(late bool) error {
		err := wr.land(late)
		if wr.op != fake.OpRenewHeartbeat || err != nil {
			in.log("%v %s %s %v lands: %v (late: %t)", in, wr.op, wr.name, wr.detail, err, late)
		}
		return err
	}
	var there, back time.Duration
	fault := ""
	if in.rough {
		there, back = oneOf(in.luck, 0, time.Millisecond, 20*time.Millisecond), oneOf(in.luck, 0, 0, 5*time.Millisecond)
		if in.luck.chance(in.badCalls) {
			fault = oneOf(in.luck, "drop", "refuse", "hang", "lose", "lose", "late", "late", "slow", "slow reply")
		}
	}
	if wr.op == fake.OpCreatePod {
		there += 10 * time.Millisecond // or pods that are deleted as fast as they are made would stop the clock
	}
	if p := in.named[wr.name]; wr.op == fake.OpDeletePod && p != nil && in.under(deletesHang, p.record.Environment) {
		fault = "hang"
		in.reached[deleteHung]++
	}
	if wr.op == fake.OpUpdatePod && (fault != "" || in.cutOffs > 0) {
		in.badUpdates++
		defer func() { in.badUpdates, in.badUpdateAt = in.badUpdates-1, in.now() }()
	}
	switch fault {
	case "slow":
		there = in.luck.between(100*time.Millisecond, 5*time.Second)
	case "slow reply":
		back = in.luck.between(100*time.Millisecond, 5*time.Second)
	}
	in.pause(ctx, there)
	switch {
	case !in.awake():
		return errCrashed
	case fault == "hang", in.cutOffs > 0 && in.blackHole:
		in.pause(ctx, 15*time.Second)
		return errors.Join(errDropped, ctx.Err())
	case ctx.Err() != nil:
		return ctx.Err()
	case in.cutOffs > 0:
		return errOutage
	case fault == "drop":
		return errDropped
	case fault == "refuse":
		return fmt.Errorf("for now: %w", backend.ErrRefused)
	case fault == "late":
		in.after(in.luck.between(time.Millisecond, latestLanding), func() {
			if land(true) == nil {
				in.reached[landedLate]++
			}
		})
		return errLost
	}
	err := land(false)
	if !in.pause(ctx, back) || fault == "lose" {
		return errors.Join(errLost, ctx.Err())
	}
	return err
}

func (in *instance) Fingerprint(template any) (string, error) { return template.(string), nil }

func (in *instance) CreatePod(ctx context.Context, req backend.CreateRequest) error {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.send(ctx, write{fake.OpCreatePod, req.Scope, req.Name, req.Record, func(late bool) error {
		if in.named[req.Name] != nil {
			in.violate(1, "%v used the name %s twice", in, req.Name)
			return nil
		}
		if in.overQuota() {
			in.reached[quotaRefused]++
			return fmt.Errorf("exceeded quota: %w", backend.ErrRefused)
		}
		p := &pod{name: req.Name, record: req.Record, createdAt: in.now(), orphan: late, owners: []*member{in.members[req.Record.Owner]}}
		in.pods, in.named[p.name] = append(in.pods, p), p
		in.checkCaps(p)
		return in.cluster.CreatePod(context.Background(), req)
	}})
}

func (in *instance) UpdatePod(ctx context.Context, req backend.UpdateRequest) (backend.Status, error) {
	return in.update(ctx, req, func() (backend.Status, error) { return in.cluster.UpdatePod(context.Background(), req) })
}

func (in *instance) LabelPod(ctx context.Context, req backend.UpdateRequest, labels backend.Labels) (backend.Status, error) {
	return in.update(ctx, req, func() (backend.Status, error) { return in.cluster.LabelPod(context.Background(), req, labels) })
}

func (in *instance) update(ctx context.Context, req backend.UpdateRequest, do func() (backend.Status, error)) (backend.Status, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	var status backend.Status
	err := in.send(ctx, write{fake.OpUpdatePod, req.Scope, req.Name, req.Record, func(bool) (err error) {
		status, err = do()
		if p := in.named[req.Name]; err == nil && status.Record != p.record {
			in.checkUpdate(p, status.Record)
		}
		return err
	}})
	switch p := in.named[req.Name]; {
	case p == nil:
	case req.Record.State == backend.StateReserved, err == nil:
		p.unmarked = req.Record.State == backend.StateReserved
	case errors.Is(err, backend.ErrRefused) && (p.unmarked || p.record.State == backend.StateReserved):
		in.first(&p.told) // it may be serving already, and must not go on without its true record
	}
	if err != nil {
		return backend.Status{}, err
	}
	return status, nil
}

func (in *instance) DeletePod(ctx context.Context, req backend.DeleteRequest) error {
	in.mu.Lock()
	defer in.mu.Unlock()
	if p := in.named[req.Name]; p != nil && req.If.Owner == in.id {
		in.ban(p, 2, doomed)
	}
	return in.send(ctx, write{fake.OpDeletePod, req.Scope, req.Name, req.If, func(bool) error {
		if p := in.named[req.Name]; p != nil && !p.gone.happened() && req.If.Holds(p.record) {
			in.checkDelete(p)
			if in.luck.chance(0.3) {
				in.terminate(p)
				return nil
			}
			p.gone = in.moment()
		}
		return in.cluster.DeletePod(context.Background(), req)
	}})
}

func (in *instance) CreateHeartbeat(ctx context.Context, h backend.Heartbeat) error {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.id = h.Instance; in.members[in.id] == nil {
		in.members[in.id] = &member{instance: in}
	}
	return in.send(ctx, write{fake.OpCreateHeartbeat, h.Scope, h.Instance, h.Beat, func(bool) error {
		if m := in.members[h.Instance]; m.beatAt == 0 {
			m.beatAt = in.now()
		}
		return in.cluster.CreateHeartbeat(context.Background(), h)
	}})
}

func (in *instance) RenewHeartbeat(ctx context.Context, h backend.Heartbeat) error {
	in.mu.Lock()
	defer in.mu.Unlock()
	m, began := in.members[h.Instance], in.now()
	err := in.send(ctx, write{fake.OpRenewHeartbeat, h.Scope, h.Instance, h.Beat, func(bool) error {
		err := in.cluster.RenewHeartbeat(context.Background(), h)
		if err == nil {
			if m.beatAt = in.now(); h.Dead {
				in.log("%v marks itself dead", in)
				in.bury(m)
			}
		}
		return err
	}})
	// One that took half the timeout was stretched by a freeze, and says nothing of the cluster.
	if err != nil && !isAny(err, backend.ErrConflict, backend.ErrNotFound) && in.now()-began <= in.cfg.HeartbeatTimeout/2 {
		in.triedToBeat = in.moment()
	}
	return err
}

func (in *instance) MarkDead(ctx context.Context, h backend.Heartbeat) error {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.checkSuspicion(h)
	return in.send(ctx, write{fake.OpMarkDead, h.Scope, h.Instance, h.Beat, func(bool) error {
		err := in.cluster.MarkDead(context.Background(), h)
		if m := in.members[h.Instance]; err == nil && !m.dead.happened() {
			in.checkMarkedDead(m)
			in.bury(m)
		}
		return err
	}})
}

func (in *instance) DeleteHeartbeat(ctx context.Context, h backend.Heartbeat) error {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.send(ctx, write{fake.OpDeleteHeartbeat, h.Scope, h.Instance, "", func(bool) error {
		err := in.cluster.DeleteHeartbeat(context.Background(), h)
		if m := in.members[h.Instance]; err == nil {
			if m.instance != in && !m.dead.happened() {
				in.violate(6, "%v deleted the heartbeat of %v, which was not marked dead", in, m.instance)
			}
			in.bury(m)
		}
		return err
	}})
}

func (w *world) bury(m *member) {
	w.first(&m.dead)
	w.tell(func(p *pod) bool { return slices.Contains(p.owners, m) })
}

// A watch is one call of Watch.
type watch struct {
	began    moment
	unsynced int  // how many of the two feeds are still listing
	silent   bool // it has stopped delivering, and does not say so
}

func (in *instance) Watch(ctx context.Context, watched string, to backend.Watcher) error {
	in.mu.Lock()
	defer in.mu.Unlock()
	if !in.awake() {
		in.pause(ctx, time.Hour)
		return errCrashed
	}
	wa := &watch{began: in.moment(), unsynced: 2}
	in.watch = wa
	// heard makes an event wait out a freeze, and drops it if nobody would hear it.
	heard := func(deliver func()) {
		in.mu.Lock()
		defer in.mu.Unlock()
		if in.awake() && !wa.silent {
			deliver()
		}
	}
	synced := func() { heard(func() { in.hearSynced(wa, to) }) }
	pods := backend.Watcher{
		Pod:       func(s backend.Status) { heard(func() { in.hearPod(s, to) }) },
		PodGone:   func(name string) { heard(func() { in.hearPodGone(name, to) }) },
		Heartbeat: func(backend.Heartbeat) {}, HeartbeatGone: func(string) {}, Synced: synced,
	}
	beats := backend.Watcher{
		Heartbeat:     func(h backend.Heartbeat) { heard(func() { in.unlocked(func() { to.Heartbeat(h) }) }) },
		HeartbeatGone: func(id string) { heard(func() { in.unlocked(func() { to.HeartbeatGone(id) }) }) },
		Pod:           func(backend.Status) {}, PodGone: func(string) {}, Synced: synced,
	}
	ctx, cancel := context.WithCancelCause(ctx)
	in.unlocked(func() {
		var feeds sync.WaitGroup
		feeds.Go(func() { cancel(in.beatFeed.Watch(ctx, watched, beats)) })
		cancel(in.podFeed.Watch(ctx, watched, pods))
		feeds.Wait()
	})
	in.awake()
	return context.Cause(ctx)
}

// The instance knows bad news once its Watcher has returned, and may act on good news as soon as it is called.
func (in *instance) hearPod(s backend.Status, to backend.Watcher) {
	p := in.named[s.Pod.Name]
	in.log("%v hears %v %v %s %s %s", in, p, s.Phase, s.Pod.Address, s.Record.Owner, s.Record.State)
	if s.Phase == backend.Ready && in.unfit[p].why == unready {
		delete(in.unfit, p)
	}
	if s.Phase >= backend.Failed {
		in.checkLoss(p)
	}
	in.unlocked(func() { to.Pod(s) })
	switch s.Phase {
	case backend.Pending, backend.Blocked:
		in.ban(p, 2, unready)
	case backend.Deleting:
		in.ban(p, 2, "it had heard that the pod was being deleted")
	case backend.Failed:
		in.mourn(p, "it had heard that the pod had failed")
	}
}

func (in *instance) hearPodGone(name string, to backend.Watcher) {
	in.log("%v hears %s gone", in, name)
	in.checkLoss(in.named[name])
	in.unlocked(func() { to.PodGone(name) })
	in.mourn(in.named[name], "it had heard that the pod was gone")
}

func (in *instance) hearSynced(wa *watch, to backend.Watcher) {
	if wa.unsynced--; wa.unsynced > 0 {
		return
	}
	in.log("%v hears synced", in)
	in.unlocked(to.Synced)
	for _, p := range in.pods {
		if p.gone.happened() && p.gone.tick < wa.began.tick && in.owns(p) {
			in.mourn(p, "a complete listing had lacked the pod")
		}
	}
}

func (in *instance) mourn(p *pod, why string) {
	in.ban(p, 2, why)
	if !in.lost[p].happened() {
		in.lost[p] = in.moment()
	}
}
