package poolmgr_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

var (
	threeNodes = []string{"n1", "n2", "n3"}
	sixWarm    = poolmgr.Environment{MinWarm: 6, MaxWarm: 6, Eager: true}
)

// onNodes runs a test on three nodes, with one instance and with three replicas. Pods take a second to start.
func onNodes(t *testing.T, test func(w *world, all []*instance)) {
	run := func(start func(*world) []*instance) func(*world) {
		return func(w *world) {
			w.cluster.SetNodes(threeNodes...)
			w.startsTake(time.Second)
			w.onLoad(func(ctx context.Context, pod backend.Pod, _ poolmgr.Function) error { return w.cluster.Probe(ctx, pod) })
			defer w.silence(false, threeNodes...)
			all := start(w)
			pass(10 * time.Second)
			test(w, all)
		}
	}
	inSubworld(t, "alone", run(func(w *world) []*instance { return []*instance{w.start(poolmgr.Config{}, sixWarm)} }))
	inSubworld(t, "replicas", run(func(w *world) []*instance {
		a, b, c := w.trio(poolmgr.Config{}, sixWarm)
		return []*instance{a, b, c}
	}))
}

func (w *world) silence(silent bool, nodes ...string) {
	for _, node := range nodes {
		w.cluster.SetNodeSilent(node, silent)
	}
}

// send makes a request as package proxy does. It ends if its pod is lost, or its node is silent for five seconds.
func (m *instance) send(f poolmgr.Function) (pod backend.Pod, err error) {
	l, err := m.within(time.Minute, f)
	if err != nil {
		return pod, err
	}
	defer l.Release()
	for range 5 {
		ctx, cancel := context.WithTimeout(context.Background(), poolmgr.SilentAfter)
		err := m.w.cluster.Probe(ctx, l.Pod())
		if cancel(); err == nil {
			l.Report(poolmgr.Answered)
			return l.Pod(), nil
		}
		if l.Report(poolmgr.Silent); l.Err() != nil {
			return l.Pod(), l.Err()
		}
	}
	l.Report(poolmgr.Unreachable)
	return l.Pod(), errors.New("no connection")
}

// placed returns a function whose pod is on the node.
func (m *instance) placed(f poolmgr.Function, node string) (poolmgr.Function, string) {
	for i, name := 0, f.Name; i < 30; i++ {
		f.Name = fmt.Sprint(name, i)
		pod, err := m.send(f)
		must(m.w, err)
		if pass(2 * time.Second); pod.Node == node {
			return f, pod.Name
		}
	}
	m.w.Fatalf("no pod was put on %s", node)
	return f, ""
}

// livingOn names the node's pods that are not being deleted.
func (w *world) livingOn(node string) (names []string) {
	pass(0)
	for _, s := range w.cluster.Statuses() {
		if s.Pod.Node == node && s.Phase != backend.Deleting {
			names = append(names, s.Pod.Name)
		}
	}
	return names
}

func (w *world) wantSilent(all []*instance, nodes ...string) {
	w.Helper()
	for _, m := range all {
		equal(w, "the silent nodes", fmt.Sprint(m.Stats().SilentNodes), fmt.Sprint(nodes))
	}
}

func TestOneHungRequestFindsADeadNode(t *testing.T) {
	onNodes(t, func(w *world, all []*instance) {
		m := all[0]
		shared, _ := m.placed(limited("shared", 1, 1), "n2")
		quiet, _ := m.placed(fn("quiet"), "n2")
		state, statePod := m.placed(session("state"), "n2")
		unreported := all[len(all)-1].acquire(state)

		w.silence(true, "n2")
		took := timed(func() {
			_, err := m.send(shared)
			wantError(w, err, poolmgr.ErrPodLost, "n2")
			wantError(w, err, poolmgr.ErrNodeSilent)
		})
		between(w, "the time to find it", took, 3*time.Second, 5*time.Second)
		pass(2 * time.Second)
		w.wantSilent(all, "n2")
		wantError(w, unreported.Err(), poolmgr.ErrNodeSilent)
		unreported.Discard()

		for i, f := range []poolmgr.Function{shared, quiet, fn("new"), session("new session")} {
			equal(w, "the time of a call", timed(func() {
				_, err := all[i%len(all)].send(f)
				must(w, err)
			}), 0)
		}
		pass(time.Minute)
		for _, name := range w.livingOn("n2") {
			s, _ := w.status(name)
			contains(w, s.Record.Function, "state")
		}
		equal(w, "warm pods", m.env().Pods.Warm, 6)

		w.silence(false, "n2")
		pod, err := m.send(existing(state))
		must(w, err)
		equal(w, "the session's pod", pod.Name, statePod)
		pass(3 * time.Second)
		w.wantSilent(all)
		m.placed(fn("later"), "n2")
	})
}

func TestALoadThatHangsFindsADeadNodeWithNoReport(t *testing.T) {
	onNodes(t, func(w *world, all []*instance) {
		w.silence(true, "n1")
		var calls []*pending
		for i := range 12 {
			calls = append(calls, all[0].begin(numbered(i)))
		}
		for _, call := range calls {
			differ(w, "the node", call.get().Pod().Node, "n1")
			between(w, "the wait", call.took, 0, 8*time.Second)
		}
	})
}

func TestWhenMostNodesAreSilentNoneIsBlamedAndNoPodIsGivenUp(t *testing.T) {
	for _, silent := range [][]string{threeNodes, threeNodes[1:]} {
		onNodes(t, func(w *world, all []*instance) {
			var functions []poolmgr.Function
			for _, node := range threeNodes {
				f, _ := all[0].placed(fn(node), node)
				functions = append(functions, f)
			}
			before := w.cluster.Pods()
			w.silence(true, silent...)
			var wg sync.WaitGroup
			for _, f := range functions {
				wg.Go(func() {
					for range 6 {
						_, _ = all[0].send(f)
					}
				})
			}
			wg.Wait()
			w.wantSilent(all)
			w.silence(false, silent...)
			pass(5 * time.Second)
			equal(w, "the pods", w.cluster.Pods(), before)
		})
	}
}

func TestASlowFunctionBlamesNoNode(t *testing.T) {
	onNodes(t, func(w *world, all []*instance) {
		leases := []*poolmgr.Lease{all[0].acquire(fn("a")), all[0].acquire(fn("b")), all[0].acquire(fn("c")), all[0].acquire(fn("d"))}
		for range 60 {
			pass(poolmgr.SilentAfter)
			for _, l := range leases {
				l.Report(poolmgr.Silent)
				must(w, l.Err())
			}
		}
		w.wantSilent(all)
	})
}

func TestAnUnreachablePodOnASoundNodeIsDiscardedUnlessItHasState(t *testing.T) {
	onNodes(t, func(w *world, all []*instance) {
		for f, stays := range map[poolmgr.Function]bool{fn("f"): false, session("s"): true} {
			l := all[0].acquire(f)
			l.Report(poolmgr.Unreachable)
			l.Release()
			w.wantExists(l.Pod().Name, stays)
		}
	})
}

func TestAPodThatIsBlockedByAnAvoidedNodeIsReplacedWhenThatReturns(t *testing.T) {
	inWorld(t, func(w *world) {
		w.cluster.SetNodes("n1", "n2")
		m := w.start(poolmgr.Config{}, sixWarm)
		f, _ := m.placed(fn("f"), "n2")
		w.cluster.SetStart(func(req backend.CreateRequest) fake.Start {
			if req.Placement != nil {
				return fake.Start{Block: "only n2 has room"}
			}
			return fake.Start{}
		})
		w.silence(true, "n2")
		_, err := m.send(f)
		wantError(w, err, poolmgr.ErrNodeSilent)
		for range 30 { // while the pods that were lost are still remembered, and as blocked ones are replaced
			pass(5 * time.Second)
			contains(w, m.env().LastError, "only n2 has room")
		}
		w.silence(false, "n2")
		pass(20 * time.Second)
		equal(w, "the pool", m.env().Pods, poolmgr.PodCounts{Warm: 6, Serving: m.env().Pods.Serving})
	})
}

func TestAPodWhoseNodeStopsReportingServesUntilItIsReplaced(t *testing.T) {
	withAndWithoutPeers(t, func(w *world, start starter) {
		m := start(poolmgr.Config{MaxPods: 5}, poolmgr.Environment{Eager: true})
		shared, state := m.call(fn("f")), m.call(session("s"))
		pass(time.Minute)
		w.startsTake(75 * time.Second)
		for _, pod := range append(w.pods(""), shared, state) {
			w.cluster.SetStale(pod, true)
		}
		for range 70 {
			pass(time.Second)
			equal(w, "the pods", []string{m.atOnce(fn("f")), m.atOnce(session("s"))}, []string{shared, state})
		}
		w.startsTake(0)
		for range 120 {
			pass(time.Second)
			equal(w, "the session's pod", m.atOnce(session("s")), state)
			m.atOnce(fn("f"))
		}
		w.wantExists(shared, false)
	})
}

func TestPodsThatWereToStartOnANodeThatStopsReportingAreReplaced(t *testing.T) {
	inWorld(t, func(w *world) {
		w.cluster.SetNodes("n1")
		m := w.start(poolmgr.Config{})
		old := m.call(fn("f"))
		pass(time.Second)
		w.startsTake(time.Hour)
		for _, warm := range w.pods("") {
			w.cluster.Remove(warm)
		}
		pass(30 * time.Second)
		w.cluster.SetNodes("n2")
		w.startsTake(time.Second)
		w.cluster.SetStale(old, true)
		pass(3 * time.Second)
		differ(w, "the pod", m.atOnce(fn("f")), old)
		equal(w, "warm pods", m.env().Pods.Warm, 3)
	})
}

func TestAPodThatOnlyTimesOutIsReplacedEverMoreRarely(t *testing.T) {
	onNodes(t, func(w *world, all []*instance) {
		m := all[0]
		call := func(f poolmgr.Function, sign poolmgr.Sign) string {
			l := m.acquire(f)
			defer l.Release()
			pass(5 * time.Second)
			l.Report(sign)
			return l.Pod().Name
		}
		f := limited("f", 1, 0)
		if len(all) > 1 {
			f = all[1].homed(f)
		}
		first, state := m.call(f), m.call(session("s"))
		for _, sign := range []poolmgr.Sign{poolmgr.TimedOut, poolmgr.TimedOut, poolmgr.Answered, 0, 99, poolmgr.TimedOut, poolmgr.TimedOut, poolmgr.TimedOut} {
			equal(w, "the pods", []string{call(f, sign), call(session("s"), poolmgr.TimedOut)}, []string{first, state})
		}
		w.wantExists(first, false)
		equal(w, "the removals", all[min(1, len(all)-1)].removals()[poolmgr.ReasonHung], 1)

		var pods []string
		for range time.Hour / (5 * time.Second) {
			pods = append(pods, call(f, poolmgr.TimedOut))
		}
		between(w, "the pods in an hour of timeouts", len(slices.Compact(pods)), 6, 8)
	})
}

func TestAnAddressThatHasChangedIsNeverHandedOutAgain(t *testing.T) {
	onNodes(t, func(w *world, all []*instance) {
		f := fn("f")
		if len(all) > 1 {
			f = all[1].homed(f)
			all[1].conn.SetLag(5 * time.Second) // the home hears late
		}
		l := all[0].acquire(f)
		pass(time.Second)
		w.cluster.ChangeAddress(l.Pod().Name, "240.9.9.9:8888")
		pass(0)
		wantError(w, l.Err(), poolmgr.ErrPodLost, "address changed")
		differ(w, "the address", all[len(all)-1].acquire(f).Address(), l.Address())
		differ(w, "the address", all[0].acquire(f).Address(), l.Address())
	})
}

func TestACallerWhoGivesUpHearsWhatAPodMayBeWaitingFor(t *testing.T) {
	onNodes(t, func(w *world, all []*instance) {
		w.startsTake(time.Hour)
		for _, m := range all {
			must(w, m.SetEnvironment(poolmgr.Environment{Name: "slow", Template: "slow", MinWarm: none, MaxWarm: none, StartTimeout: time.Minute}))
		}
		pass(time.Second)
		f := poolmgr.Function{Name: "f", Environment: "slow"}
		if len(all) > 1 {
			f = all[1].homed(f)
		}
		call := all[0].begin(f)
		for _, s := range w.cluster.Statuses() {
			if s.Record.Environment == "slow" {
				w.cluster.SetPhase(s.Pod.Name, backend.Pending, `Secret "keys"`)
			}
		}
		pass(30 * time.Second)
		call.wantWaiting()
		call.cancel()
		call.wantError(context.Canceled, `Secret "keys"`)
	})
}

// One node at a time is cut off, for a random time, while pods are evicted and calls go on.
func TestNodesThatComeAndGoCostNoSessionAndLeaveNothing(t *testing.T) {
	for seed := range uint64(4) {
		onNodes(t, func(w *world, all []*instance) {
			random := rand.New(rand.NewPCG(seed, 0))
			sessions := map[poolmgr.Function]string{}
			for i := range 4 {
				f := session(fmt.Sprint("s", i))
				f.IdleTimeout = time.Hour
				sessions[f] = all[0].call(f)
			}
			for range 8 {
				node, cut := threeNodes[random.IntN(3)], time.Duration(random.Int64N(int64(30*time.Second)))
				w.silence(true, node)
				time.AfterFunc(cut, func() { w.silence(false, node) })
				var wg sync.WaitGroup
				began := time.Now()
				for i := range 12 {
					f, m := limited(fmt.Sprint("f", random.IntN(12)), 0, 0), all[random.IntN(len(all))]
					if victims := w.pods(f.Name); i%4 == 0 && len(victims) > 0 {
						w.cluster.Evict(victims[0])
					}
					wg.Go(func() {
						for ; time.Since(began) < 40*time.Second; time.Sleep(time.Second) {
							sent := time.Since(began)
							if _, err := m.send(f); err != nil && sent > 7*time.Second {
								w.Errorf("seed %d: a call failed %v after %s was cut off: %v", seed, sent, node, err)
							}
						}
					})
				}
				wg.Wait()
				w.wantSilent(all)
				for f, pod := range sessions {
					equal(w, "the session's pod", all[0].call(existing(f)), pod)
				}
			}
		})
	}
}
