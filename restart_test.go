package poolmgr_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

// exit crashes the instance and lets its goroutines end, so that hundreds of crashed instances do
// not go on retrying. None of its calls reaches the cluster.
func (m *instance) exit() {
	m.crash()
	m.setHook(func(context.Context, fake.Call, func() error) error { return backend.ErrNotFound })
	go func() { _ = m.Close(context.Background()) }() // the world's end waits for it
}

func TestWhatACrashLoopLeavesStaysBoundedAndNothingGoesEarly(t *testing.T) {
	const heartbeatTimeout, maxFunctionTimeout = 15 * time.Second, 5 * time.Minute // the defaults
	for name, c := range map[string]struct {
		life     time.Duration
		handover bool
		env      poolmgr.Environment
	}{
		"lives of 11s":                {life: 11 * time.Second},
		"lives of 11s, with Handover": {life: 11 * time.Second, handover: true},
		"lives of 3s":                 {life: 3 * time.Second, env: poolless("env")},
	} {
		inSubworld(t, name, func(w *world) {
			type life struct {
				id, pod      string
				began, ended time.Time
			}
			var lives []life
			// census counts what is left, and checks that nothing has gone early.
			census := func() (int, int) {
				pods, beating := map[string]bool{}, map[string]bool{}
				for _, pod := range w.cluster.Pods() {
					pods[pod.Name] = true
				}
				for _, h := range w.cluster.Heartbeats() {
					beating[h.Instance] = !h.Dead
				}
				for _, l := range lives {
					if since := time.Since(l.ended); since < maxFunctionTimeout && !pods[l.pod] {
						w.Fatalf("pod %s is gone %v after its owner crashed", l.pod, since)
					}
					if since := time.Since(l.began); since < heartbeatTimeout && !beating[l.id] {
						w.Fatalf("instance %s is taken for dead %v after it began", l.id, since)
					}
				}
				return len(pods), len(beating)
			}
			loop := func(d time.Duration) (mostPods, mostHeartbeats int) {
				for end := time.Now().Add(d); time.Now().Before(end); {
					l := life{began: time.Now()}
					m := w.start(poolmgr.Config{Handover: c.handover, Logger: unlogged}, c.env)
					l.id, l.pod = m.Stats().Instance, m.call(fn("f"))
					pass(c.life)
					m.exit()
					l.ended = time.Now()
					lives = append(lives, l)
					pods, heartbeats := census()
					mostPods, mostHeartbeats = max(mostPods, pods), max(mostHeartbeats, heartbeats)
				}
				return mostPods, mostHeartbeats
			}
			pods, heartbeats := loop(12 * time.Minute)
			laterPods, laterHeartbeats := loop(5 * time.Minute)
			if laterPods > pods+pods/10+3 || laterHeartbeats > heartbeats+heartbeats/10+3 {
				w.Fatalf("in five more minutes, pods grew from %d to %d and heartbeats from %d to %d", pods, laterPods, heartbeats, laterHeartbeats)
			}
		})
	}
}

func TestACrashLoopNeverTakesALivePeerForDead(t *testing.T) {
	for _, life := range []time.Duration{3 * time.Second, 11 * time.Second} {
		// With the longer timeout, most lives pass without seeing the peer renew.
		for _, timeout := range []time.Duration{15 * time.Second, 2 * time.Minute} {
			inSubworld(t, fmt.Sprintf("lives of %v, and a peer's timeout of %v", life, timeout), func(w *world) {
				peer := w.start(poolmgr.Config{HeartbeatTimeout: timeout})
				id, held := peer.Stats().Instance, peer.acquire(fn("f"))
				for range 6 * time.Minute / life {
					m := w.start(poolmgr.Config{Logger: unlogged})
					pass(life)
					m.exit()
				}
				equal(w, "id", peer.Stats().Instance, id)
				must(w, held.Err())
			})
		}
	}
}

func TestAPodWhoseDeleteIsSlowIsNotAdoptedAfterItWasGivenUp(t *testing.T) {
	for way, giveUp := range map[string]func(*instance, *poolmgr.Lease){
		"discarded": func(_ *instance, l *poolmgr.Lease) { l.Discard() },
		"evicted":   func(m *instance, l *poolmgr.Lease) { l.Release(); m.Evict("f") },
	} {
		for end, leave := range map[string]func(*instance){
			"a crash": (*instance).crash,
			"a close that is cut short": func(m *instance) {
				ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
				defer cancel()
				_ = m.Close(ctx) // it cannot finish
				m.crash()
			},
		} {
			for _, c := range []struct {
				mode  poolmgr.Mode
				ahead int
			}{{poolmgr.Shared, 0}, {poolmgr.Shared, 50}, {poolmgr.Stateful, 0}} {
				inSubworld(t, fmt.Sprintf("%v, %s behind %d deletes, before %s", c.mode, way, c.ahead, end), func(w *world) {
					cfg, f := poolmgr.Config{Handover: true, Logger: unlogged}, inMode("f", c.mode)
					a := w.start(cfg)
					held, sound, others := a.acquire(f), a.call(fn("sound")), series("env", "other", c.ahead)
					a.callEach(others)
					pass(time.Minute)
					defer a.hangDeletes("env")()
					for _, other := range others {
						a.Evict(other.Name)
					}
					giveUp(a, held)
					pass(2 * time.Second)
					leave(a)

					b := w.start(cfg)
					pass(time.Minute)
					for _, e := range eventsOf[poolmgr.PodAdopted](b) {
						if e.Function != "" && e.Function != "sound" {
							w.Fatalf("pod %s of %s was adopted", e.Pod, e.Function)
						}
					}
					differ(w, "pods", b.call(f), held.Pod().Name)
					equal(w, "the pod that was not given up", b.call(fn("sound")), sound)
				})
			}
		}
	}
}

func statefulSeries(prefix string, n, concurrency int) []poolmgr.Function {
	fns := series("env", prefix, n)
	for i := range fns {
		fns[i].Mode, fns[i].Concurrency = poolmgr.Stateful, concurrency
	}
	return fns
}

// closeWithLosses closes an instance that may have an error to tell, now and at the world's end.
func (m *instance) closeWithLosses() error {
	m.crashed = true
	return m.Close(context.Background())
}

// removedFor names, in order, the functions that had a pod removed for one of the reasons.
func (m *instance) removedFor(reasons ...poolmgr.Reason) (names []string) {
	for _, e := range eventsOf[poolmgr.PodRemoved](m) {
		if e.Function != "" && slices.Contains(reasons, e.Reason) {
			names = append(names, e.Function)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// unadopted names the functions whose pods, as callEach returned them, none of the peers has.
func (w *world) unadopted(pods map[string]string, peers ...*instance) (names []string) {
	pass(0)
	for name, pod := range pods {
		if owner := w.recordOf(pod).Owner; !slices.ContainsFunc(peers, func(m *instance) bool { return m.Stats().Instance == owner }) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// wantNamed checks that Close's error names the lost functions, and none of the others.
func (w *world) wantNamed(err error, all map[string]string, lost []string) {
	w.Helper()
	if err == nil {
		w.Fatalf("Close returned nil, though the state of %v is lost", lost)
	}
	contains(w, err.Error(), lost...)
	for name := range all {
		if !slices.Contains(lost, name) && strings.Contains(err.Error(), name) {
			w.Fatalf("%q names %s, which was adopted", err, name)
		}
	}
}

func TestIdlePodsOfPeersAtTheirCapsMakeRoomForState(t *testing.T) {
	for name, c := range map[string]struct {
		peers       int
		environment bool // the cap is the environment's, not the instance's
		deletesTake time.Duration
	}{
		"one peer":                {peers: 1},
		"three peers":             {peers: 3},
		"an environment's cap":    {peers: 1, environment: true},
		"deletes that take time":  {peers: 1, deletesTake: 100 * time.Millisecond},
		"three with such deletes": {peers: 3, deletesTake: 100 * time.Millisecond},
	} {
		inSubworld(t, name, func(w *world) {
			const n = 30
			a := w.start(handover)
			pods := a.callEach(statefulSeries("sandbox", n, 0))
			var peers []*instance
			for range c.peers {
				cfg, env := poolmgr.Config{Handover: true, MaxPods: n / c.peers}, poolmgr.Environment{}
				if c.environment {
					cfg.MaxPods, env.MaxPods = 0, cfg.MaxPods
				}
				b := w.start(cfg, env)
				b.callEach(series("env", "idle", n/c.peers))
				b.setHook(func(_ context.Context, call fake.Call, do func() error) error {
					if call.Op == fake.OpDeletePod {
						time.Sleep(c.deletesTake)
					}
					return do()
				})
				peers = append(peers, b)
			}
			pass(10 * time.Second)
			a.close()
			equal(w, "not adopted", w.unadopted(pods, peers...), nil)
			equal(w, "reported as lost", a.removedFor(poolmgr.ReasonUnadopted, poolmgr.ReasonLost), nil)
			for _, b := range peers {
				must(w, b.RemoveEnvironment("env")) // or the last to close would have no room for the others' state
			}
		})
	}
}

func TestStateThatNoPeerHasRoomForIsReportedByCloseAndAnEvent(t *testing.T) {
	for name, c := range map[string]struct {
		fill func(*instance)
		lost int
	}{
		"the peer's pods are busy":     {func(b *instance) { longestWait(b.burst(series("env", "busy", 6))) }, 4},
		"the peer's pods are stateful": {func(b *instance) { b.callEach(statefulSeries("theirs", 6, 0)) }, 4},
		"only some of its pods are idle": {func(b *instance) {
			longestWait(b.burst(series("env", "busy", 4)))
			b.callEach(series("env", "idle", 2))
		}, 2},
	} {
		inSubworld(t, name, func(w *world) {
			a, b := w.start(handover), w.start(poolmgr.Config{Handover: true, MaxPods: 6})
			pods := a.callEach(statefulSeries("sandbox", 4, 0))
			pods["stateless"] = a.call(fn("stateless"))
			c.fill(b)
			pass(10 * time.Second)
			err := a.closeWithLosses()

			lost := slices.DeleteFunc(w.unadopted(pods, b), func(name string) bool { return name == "stateless" })
			between(w, "stateful pods that were not adopted", len(lost), c.lost, c.lost)
			n := b.env().Pods
			between(w, "the peer's pods", n.Starting+n.Warm+n.Specializing+n.Serving+n.Draining, 0, 6)
			w.wantNamed(err, pods, lost)
			equal(w, "reported as unadopted", a.removedFor(poolmgr.ReasonUnadopted), lost)
		})
	}
}

func TestStateThatIsDroppedOnBeingTakenForDeadIsReported(t *testing.T) {
	for name, c := range map[string]struct {
		concurrency int  // with a limit, a dead instance's pod is not adopted
		peerIsFull  bool // and without one, only where there is room
		closesAfter time.Duration
		lost        int
	}{
		"it has a concurrency limit":    {concurrency: 1, closesAfter: 10 * time.Second, lost: 3},
		"the peer is full":              {peerIsFull: true, closesAfter: 10 * time.Second, lost: 3},
		"Close comes before the news":   {peerIsFull: true, lost: 3},
		"unless the peer has taken all": {closesAfter: 10 * time.Second},
	} {
		inSubworld(t, name, func(w *world) {
			a := w.start(poolmgr.Config{Handover: true, Logger: unlogged}, poolless("env"))
			b := w.start(poolmgr.Config{Handover: true, MaxPods: 3})
			pods := a.callEach(statefulSeries("sandbox", 3, c.concurrency))
			if c.peerIsFull {
				longestWait(b.burst(series("env", "busy", 3)))
			}
			pass(time.Second)
			a.conn.SetOutage(true)
			pass(30 * time.Second)
			a.conn.SetOutage(false)
			pass(c.closesAfter)
			err := a.closeWithLosses()

			lost := w.unadopted(pods, b)
			between(w, "stateful pods that were not adopted", len(lost), c.lost, c.lost)
			if c.lost == 0 {
				must(w, err)
				return
			}
			w.wantNamed(err, pods, lost)
			reasons := []poolmgr.Reason{poolmgr.ReasonLost}
			if c.closesAfter == 0 {
				reasons = append(reasons, poolmgr.ReasonUnadopted) // it may have offered them before it heard
			}
			equal(w, "reported", a.removedFor(reasons...), lost)
		})
	}
}
