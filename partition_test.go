package poolmgr_test

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

// This file is replicas that cannot reach each other, or the backend.

func TestAHomeThatLivesButCannotBeReached(t *testing.T) {
	inWorld(t, func(w *world) {
		var log bytes.Buffer
		a, b := w.replica(poolmgr.Config{Logger: unlogged}), w.replica(poolmgr.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))})
		pass(10 * time.Second)
		standing, cold, exact := a.homed(fn("standing")), a.homed(limited("cold", 4, 0)), a.homed(limited("exact", 0, 1))
		pod, address := b.call(standing), b.Stats().Peers[0].Address
		b.peers.SetCut(true)
		call := b.begin(exact)
		var own string
		between(w, "failing open", timed(func() { own = b.call(cold) }), time.Second, 2*time.Second)
		call.wantError(poolmgr.ErrPodElsewhere, address)
		between(w, "the refusal", call.took, 0, 10*time.Second)
		for range 20 {
			pass(time.Minute)
			equal(w, "pod", b.atOnce(standing), pod)
			equal(w, "pod", b.atOnce(cold), own)
		}
		between(w, "a later refusal", timed(func() { b.fails(exact, poolmgr.ErrPodElsewhere) }), 0, time.Second)
		differ(w, "the peer's trouble", b.Stats().Peers[0].Unreachable, "")

		b.peers.SetCut(false)
		pass(3 * time.Second)
		equal(w, "removed", b.removedFor(poolmgr.ReasonFailedOpen), []string{cold.Name})
		equal(w, "owner", w.recordOf(b.call(cold)).Owner, a.id())
		equal(w, "the peer's trouble", b.Stats().Peers[0].Unreachable, "")
		b.close()
		contains(w, log.String(), "a peer cannot be reached", "NetworkPolicy", address, "can be reached again")
	})
}

func TestAnEnvironmentsCapOnFunctionsMakesThemExact(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio(poolmgr.Config{Logger: unlogged}, poolmgr.Environment{MaxPodsPerFunction: 5})
		b.peers.SetCutFrom(a.peers, true)
		b.fails(a.homed(fn("f")), poolmgr.ErrPodElsewhere)
		b.peers.SetCutFrom(a.peers, false)
	})
}

func TestTheRequestsOfACrashedOrSilentBorrowerStopCountingAndAreNotKilled(t *testing.T) {
	for name, fault := range map[string]func(*instance){
		"crashed": (*instance).crash,
		"silent":  func(m *instance) { m.peers.SetCut(true) },
	} {
		inSubworld(t, name, func(w *world) {
			a, b, _ := w.trio(poolmgr.Config{Logger: unlogged})
			f, s := a.homed(limited("f", 1, 1)), a.homed(session("s"))
			s.Concurrency = 1
			old, state := b.acquire(f), b.acquire(s)
			fault(b)
			calls := []*pending{a.begin(f), a.begin(s)}
			differ(w, "pods", calls[0].get().Pod().Name, old.Pod().Name)
			equal(w, "state", calls[1].get().Pod(), state.Pod())
			between(w, "the wait", calls[0].took, 2*heartbeatTimeout/3, heartbeatTimeout+2*time.Second)
			pass(maxFunctionTimeout)
			w.wantExists(old.Pod().Name, true)
			pass(heartbeatTimeout)
			equal(w, "removed", a.removedFor(poolmgr.ReasonWrittenOff), []string{f.Name})
			b.peers.SetCut(false)
		})
	}
}

func TestASilentBorrowersStandingLoanKeepsItsPodUntilThatDrains(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio(poolmgr.Config{Logger: unlogged})
		f := a.homed(session("f"))
		pod := b.call(f)
		b.peers.SetCutFrom(a.peers, true)
		for range 30 {
			pass(time.Minute)
			equal(w, "pod", b.atOnce(f), pod)
		}
		held := b.acquire(f)
		a.Evict(f.Name)
		call := a.begin(f)
		b.fails(f, poolmgr.ErrPodElsewhere) // it has seen the pod drain
		pass(maxFunctionTimeout - 10*time.Second)
		must(w, held.Err())
		call.wantWaiting() // the home cannot know that the borrower has let go
		differ(w, "pods", call.get().Pod().Name, pod)
		b.peers.SetCutFrom(a.peers, false)
	})
}

func TestAShardWhoseNewHomeCannotReachABorrowerServesWhatHasNoLimit(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{Logger: unlogged})
		var free, capped []poolmgr.Function
		for _, name := range []string{"p", "q", "r", "s", "t", "u", "v", "w"} {
			free, capped = append(free, a.homed(session(name))), append(capped, a.homed(limited(name+"-capped", 1, 1)))
		}
		pods := a.callEach(append(free, capped...))
		b.peers.SetCutFrom(c.peers, true)
		a.close()
		var waited time.Duration
		for i, f := range free {
			if w.recordOf(pods[f.Name]).Owner == b.id() {
				equal(w, "pod", b.atOnce(f), pods[f.Name])
			}
			if w.recordOf(pods[capped[i].Name]).Owner == b.id() {
				waited += timed(func() { b.call(capped[i]) })
			}
		}
		between(w, "the wait for a limited pod", waited, heartbeatTimeout-3*time.Second, heartbeatTimeout+2*time.Second)
		b.peers.SetCutFrom(c.peers, false)
	})
}

func TestALoanEndsWhenNobodyTakesItsPodFromADeadOwner(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b := w.replica(poolmgr.Config{Logger: unlogged}), w.replica(poolmgr.Config{Logger: unlogged})
		pass(10 * time.Second)
		f := a.homed(session("f"))
		pod := b.call(f)
		pass(time.Second)
		b.failNext("ReplaceTable", 1000, errInjected, false)
		a.crash()
		pass(heartbeatTimeout + 5*time.Second)
		equal(w, "pod", b.atOnce(f), pod)
		pass(heartbeatTimeout)
		wantError(w, b.callWithin(w.Context(), time.Second, f), context.DeadlineExceeded, "shard to move", errInjected.Error())
		b.setHook(nil)
		equal(w, "pod", b.call(f), pod)
	})
}

func TestACrashedHomesSessionsWaitForTheirShardHoweverLongThatTakes(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b := w.replica(poolmgr.Config{Logger: unlogged}), w.replica(poolmgr.Config{Logger: unlogged})
		pass(10 * time.Second)
		s, f := a.homed(session("s")), a.homed(limited("f", 1, 1))
		s.IdleTimeout = time.Hour
		state, other := b.call(s), b.call(f)
		pass(time.Second)
		b.failNext(fake.OpReplaceTable, 100_000, errInjected, false)
		a.crash()
		pass(2 * maxFunctionTimeout)
		b.setHook(nil)
		equal(w, "pod", b.call(existing(s)), state)
		pass(2 * maxFunctionTimeout)
		w.wantExists(other, false)
	})
}

func TestAShardsPodThatNoReplicaCanUseIsCleanedUpAfterItsOwner(t *testing.T) {
	inWorld(t, func(w *world) {
		a, _ := w.replica(poolmgr.Config{Logger: unlogged}), w.replica(poolmgr.Config{Logger: unlogged})
		pass(10 * time.Second)
		pod := a.call(a.homed(session("s")))
		pass(time.Second)
		a.crash()
		record := w.recordOf(pod)
		record.Details = strings.Replace(record.Details, "stateful", "of-a-later-release", 1)
		_, err := w.cluster.UpdatePod(w.Context(), backend.UpdateRequest{Scope: "default", Name: pod, If: backend.Condition{Owner: record.Owner, State: record.State}, Record: record})
		must(w, err)
		pass(2 * maxFunctionTimeout)
		w.wantExists(pod, false)
	})
}

func TestHomesGoOnLendingWhileTheBackendIsDown(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{Logger: unlogged})
		fns := []poolmgr.Function{a.homed(fn("f")), a.homed(limited("g", 1, 1)), a.homed(session("h"))}
		pods, revision := a.callEach(fns), w.table().Revision
		pass(time.Second)
		for _, down := range []bool{true, false} {
			for _, m := range []*instance{a, b, c} {
				m.conn.SetOutage(down)
			}
			for range 20 {
				pass(7 * time.Second)
				for _, f := range fns {
					equal(w, "pods", []string{b.atOnce(f), c.atOnce(f)}, []string{pods[f.Name], pods[f.Name]})
				}
			}
		}
		equal(w, "revision", w.table().Revision, revision)
	})
}

func TestAPodThatDrainsOnlyForACrashedBorrowerIsReplacedAtOnce(t *testing.T) {
	for _, f := range []poolmgr.Function{limited("f", 0, 1), {Name: "s", Environment: "env", Mode: poolmgr.Stateful, MaxPods: 1}} {
		inSubworld(t, f.Name, func(w *world) {
			a, b, c := w.trio(poolmgr.Config{Logger: unlogged})
			f := a.homed(f)
			b.call(f)
			b.crash()
			pass(30 * time.Second)
			c.acquire(f).Discard()
			between(w, "the wait for a new pod", timed(func() { c.call(f) }), 0, 20*time.Second)
		})
	}
}

func TestACrashedBorrowerDoesNotHoldUpColdStartsAtACap(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{Logger: unlogged, MaxPods: 5, IdleTimeout: time.Hour}, poolless("env"))
		for i := range 5 {
			f := a.homed(fn(fmt.Sprint("f", i, "-")))
			b.call(f)
		}
		pass(10 * time.Minute)
		b.crash()
		pass(30 * time.Second)
		between(w, "a cold start", timed(func() { c.call(a.homed(fn("cold"))) }), 0, 20*time.Second)
	})
}

func TestACrashedHomesLastHeartbeatIsNoSignOfLife(t *testing.T) {
	for at := time.Duration(0); at < heartbeatTimeout/3; at += 250 * time.Millisecond {
		inSubworld(t, at.String(), func(w *world) {
			a, b := w.replica(poolmgr.Config{Logger: unlogged}), w.replica(poolmgr.Config{Logger: unlogged})
			b.conn.SetLag(2 * time.Second)
			pass(20*time.Second + at)
			f := a.homed(session("f"))
			a.crash()
			between(w, "the wait", timed(func() { b.call(f) }), 2*heartbeatTimeout/3, heartbeatTimeout+5*time.Second) // the lag delays the cold start too
		})
	}
}
