package scope

import (
	"fmt"
	"math"
	"math/rand/v2"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/seeded"
)

// The world checks every step as it is taken. This adds what must hold in the end.
func TestNothingGoesEarlyAndAllThatTheDeadLeftGoesInTheEnd(t *testing.T) {
	seeded.Run(t, 20, func(t *testing.T, random *rand.Rand) {
		w := newWorld(t, random)
		w.storm()
		last := w.start(true)
		if in := w.running[0]; !in.own.Closing {
			last = in
		}
		w.running, w.calm, last.lag = []*instance{last}, true, 0
		w.pass(90 * time.Second)

		if own := w.podsOf(last.member.ID()); len(own) != len(w.pods) || len(w.heartbeats) != 1 {
			t.Errorf("%d pods and %d heartbeats of others are left", len(w.pods)-len(own), len(w.heartbeats)-1)
		}
		for _, s := range sessions {
			if last.waiting[s] {
				t.Errorf("the callers of %v were never woken", s)
			}
		}
		v := last.view
		left := len(v.peers) - 1 + v.duePeers.Len() - 1 + v.pods.Len() + v.byAddress.Len() + v.duePods.Len() + len(v.sessions) + len(v.parked.Get("env"))
		for _, s := range sessions {
			left += len(v.byFunction.Get("", s.Name))
		}
		if left != 0 || v.HasSuccessor() {
			t.Errorf("the view still holds %d things: %+v", left, v)
		}
	})
}

func TestCallersWaitNoLongerThanElsewhereWouldHaveThem(t *testing.T) {
	seeded.Run(t, 30, func(t *testing.T, random *rand.Rand) {
		w := newWorld(t, random)
		owner, heir := w.start(true), w.start(true)
		w.pass(2 * time.Second)
		for range 6 {
			owner.createPod()
		}
		if random.IntN(2) == 0 {
			owner.offerAll()
		}
		owner.crash()
		for range 160 {
			w.pass(tick)
			for _, s := range sessions {
				if _, wait := heir.view.Elsewhere(s, heir.clock()); heir.waiting[s] && !wait {
					t.Fatalf("the callers of %v need not wait, and no step said so", s)
				}
			}
		}
	})
}

func TestASeedGivesTheSameStepsInTheSameOrder(t *testing.T) {
	seeded.Run(t, 5, func(t *testing.T, random *rand.Rand) {
		seed := random.Uint64()
		steps := func() []string {
			w := newWorld(t, rand.New(rand.NewPCG(seed, 0)))
			w.storm()
			return w.steps
		}
		if first, second := steps(), steps(); !slices.Equal(first, second) {
			t.Errorf("%.500s", cmp.Diff(first, second))
		}
	})
}

func TestHostsThatEachLiveBrieflyFinishACleanUpBetweenThem(t *testing.T) {
	seeded.Run(t, 5, func(t *testing.T, random *rand.Rand) {
		w := newWorld(t, random)
		in := w.start(false)
		w.pass(time.Second)
		for range 5 {
			in.createPod()
		}
		for lives := 0; len(w.pods) > 0; lives++ {
			if lives == 150 {
				t.Fatalf("%d pods are left after %d lives", len(w.pods), lives)
			}
			in.crash()
			w.now += seeded.Pick(random, 0, 0, 0, time.Second)
			in = w.start(false)
			w.pass(time.Second + seeded.UpTo(random, 1750*time.Millisecond)) // shorter than any timeout
		}
	})
}

var settings = format.Heartbeat{HeartbeatTimeout: 30 * time.Second, MaxFunctionTimeout: time.Minute, Handover: true}

func joinedView(random *rand.Rand) *View {
	member := NewMember(settings.HeartbeatTimeout, random)
	member.Beaten(1, 1, nil)
	return NewView(member, settings)
}

func TestDetailsFitIn4KiBAndGarbageInWaitedHarmsNoLivePeer(t *testing.T) {
	seeded.Run(t, 5, func(t *testing.T, random *rand.Rand) {
		v, peers := joinedView(random), 1+random.IntN(60)
		id := func(i int) string { return fmt.Sprintf("i%062d", i) }
		number := func() int64 { return seeded.Pick(random, 0, -1, math.MinInt64, math.MaxInt64, random.Int64()) }
		for i := range peers {
			details := settings
			details.Waited = map[string]format.Wait{v.member.ID(): {number(), number()}}
			for range 4 { // of itself, in circles, and of strangers
				details.Waited[id(random.IntN(peers+2))] = format.Wait{number(), number()}
			}
			v.SawHeartbeat(1, backend.Heartbeat{Instance: id(i), Beat: math.MaxInt64, Dead: i%2 == 1, Details: seeded.Pick(random, details.Encode(), details.Encode(), `{"waited":{"x":"y"}}`)})
			v.SawPod(backend.Status{Pod: backend.Pod{Name: id(i)}, Record: backend.Record{Owner: id(i), Function: "f", Version: fmt.Sprint(i % 2)}})
		}
		v.Synced(1)
		for step, ok := v.Next(time.Second); ok; step, ok = v.Next(time.Second) {
			if step.MarkDead != nil {
				v.Called(time.Second, step, backend.ErrConflict)
			} else if p := step.Pod; p != nil && p.Status.Record.Version == "0" && (v.Verdict(p, time.Second).Delete || v.Verdict(p, time.Second).Adopt) {
				t.Fatalf("%+v for the pod of a live peer", v.Verdict(p, time.Second))
			}
		}
		details := format.Heartbeat{HeartbeatTimeout: math.MaxInt64, MaxFunctionTimeout: math.MaxInt64, Handover: true, Closing: true, Waited: v.Waits(2 * time.Second)}
		if n := len(details.Encode()); n > 4096 || len(details.Waited) == 0 {
			t.Errorf("%d waits take %d bytes", len(details.Waited), n)
		}
		for id, wait := range details.Waited {
			if wait[1] < 0 {
				t.Errorf("the wait on %s is %v", id, wait)
			}
		}
	})
}

func TestAnInstanceThatMayHaveBeenTakenForDeadLeavesTheScopeAlone(t *testing.T) {
	v := joinedView(rand.New(rand.NewPCG(1, 1)))
	v.SawHeartbeat(1, backend.Heartbeat{Instance: "old", Beat: 1, Dead: true})
	v.SawPod(backend.Status{Pod: backend.Pod{Name: "pod"}, Record: backend.Record{Owner: "old"}})
	if step, ok := v.Next(1); ok {
		t.Errorf("before the listing has ended: %+v", step)
	}
	v.Synced(1)
	if step, ok := v.Next(time.Minute); ok {
		t.Errorf("a minute after its own heartbeat: %+v", step)
	}
	v.member.Beaten(time.Minute, time.Minute, nil)
	if step, _ := v.Next(time.Minute); step.Pod == nil || !v.Verdict(step.Pod, time.Minute).Delete {
		t.Errorf("after its next heartbeat: %+v, want the pod deleted", step)
	}
}

func TestAMemberBeatsInTimeAndNeverRepeatsACreate(t *testing.T) {
	label := regexp.MustCompile(`^[a-z][a-z0-9]{12}$`)
	seeded.Run(t, 50, func(t *testing.T, random *rand.Rand) {
		timeout := time.Second + seeded.UpTo(random, time.Minute)
		m, began, created := NewMember(timeout, random), time.Duration(1), map[string]bool{}
		for range 50 {
			if !m.Joined() && (created[m.ID()] || !label.MatchString(m.ID()) || m.NextBeat() != 1) {
				t.Fatalf("%q is no new instance", m.ID())
			}
			created[m.ID()] = true
			now, err := began+seeded.UpTo(random, timeout/3), seeded.Pick(random, nil, errDown)
			next := m.Beaten(now, began, err)
			if _, got := m.Err(); (got == nil) != (err == nil) {
				t.Fatalf("Err is %v after %v", got, err)
			}
			if next <= began || next > now+timeout/3 || m.Joined() && m.FreshUntil() != began+timeout {
				t.Fatalf("a beat from %v to %v with a timeout of %v: the next is at %v, fresh until %v", began, now, timeout, next, m.FreshUntil())
			}
			if began = max(next, now); random.IntN(10) == 0 {
				m.Expel()
			}
		}
	})
}

func TestCallersStopWaitingWhenASessionsOwnerShowsThatItIsAlive(t *testing.T) {
	v, s := joinedView(rand.New(rand.NewPCG(1, 1))), sessions[0]
	v.SawHeartbeat(1, backend.Heartbeat{Instance: "peer", Beat: 1})
	v.SawPod(backend.Status{Pod: backend.Pod{Name: "pod", Address: "address"}, Phase: backend.Ready, Record: backend.Record{
		Owner: "peer", State: backend.StateServing, Function: s.Name, Version: s.Version, Environment: s.Environment, Details: format.Pod{Mode: format.Stateful}.Encode(),
	}})
	v.Synced(1)
	for ok := true; ok; {
		_, ok = v.Next(1)
	}
	if _, wait := v.Elsewhere(s, 1); !wait {
		t.Error("callers do not wait for a peer that may have crashed")
	}
	v.SawHeartbeat(time.Second, backend.Heartbeat{Instance: "peer", Beat: 2})
	step, _ := v.Next(time.Second)
	if p, wait := v.Elsewhere(s, time.Second); step.Session == nil || *step.Session != s || p == nil || wait {
		t.Errorf("after its next beat the step is %+v, and that callers wait is %v", step, wait)
	}
}
