package backendtest

import (
	"context"
	"fmt"
	"maps"
	"net"
	"runtime"
	"strconv"
	"sync"
	"time"

	"github.com/poolmgr/poolmgr/backend"
)

// A view is a running watch. It checks on every event what must hold of any watch.
type view struct {
	s       *suite
	method  string // Watch or WatchTable
	cancel  context.CancelFunc
	ended   chan struct{}
	changed chan struct{}
	during  func() // runs inside each report of an object

	mu         sync.Mutex // guards all below
	pods       map[string]backend.Status
	heartbeats map[string]backend.Heartbeat
	ready      map[string]backend.Pod // each pod as it was when first Ready
	gone       map[string]bool        // pods and instances
	busy       map[string]bool        // pods and instances with a report in progress
	table      backend.Table
	synced     bool
	returned   bool
	cause      error
	faults     []string
}

// watch starts a view that lasts until the test ends, and waits until it has synced.
func (s *suite) watch() *view {
	s.Helper()
	return s.watchWith(runtime.Gosched)
}

func (s *suite) watchWith(during func()) *view {
	s.Helper()
	v := s.newView(during)
	v.start("Watch", func(ctx context.Context) error {
		return s.Backend.Watch(ctx, s.scope, backend.Watcher{
			Pod:           func(p backend.Status) { v.report(p.Pod.Name, func() { v.setPod(p) }) },
			PodGone:       func(name string) { v.report(name, func() { v.gone[name] = true; delete(v.pods, name) }) },
			Heartbeat:     func(h backend.Heartbeat) { v.report(h.Instance, func() { v.setHeartbeat(h) }) },
			HeartbeatGone: func(id string) { v.report(id, func() { v.gone[id] = true; delete(v.heartbeats, id) }) },
			Synced: func() {
				v.edit(func() {
					v.expect(!v.synced, "Synced was called twice")
					v.synced = true
				})
			},
		})
	})
	v.await("Synced", func() bool { return v.synced })
	return v
}

func (s *suite) newView(during func()) *view {
	return &view{
		s: s, during: during,
		ended: make(chan struct{}), changed: make(chan struct{}, 1),
		pods: map[string]backend.Status{}, heartbeats: map[string]backend.Heartbeat{},
		ready: map[string]backend.Pod{}, gone: map[string]bool{}, busy: map[string]bool{},
	}
}

// start runs the call that feeds the view until the test ends.
func (v *view) start(method string, call func(context.Context) error) {
	ctx, cancel := context.WithCancel(context.Background())
	v.method, v.cancel = method, cancel
	go func() {
		defer close(v.ended)
		err := call(ctx)
		v.edit(func() {
			v.expect(err != nil, "%s returned nil", method)
			v.returned, v.cause = true, err
		})
	}()
	v.s.Cleanup(v.stop)
}

// snapshot returns what a new watch has reported once it has synced.
func (s *suite) snapshot() (map[string]backend.Status, map[string]backend.Heartbeat) {
	s.Helper()
	v := s.watch()
	defer v.stop()
	return v.all()
}

func (v *view) all() (map[string]backend.Status, map[string]backend.Heartbeat) {
	v.mu.Lock()
	defer v.mu.Unlock()
	return maps.Clone(v.pods), maps.Clone(v.heartbeats)
}

// stop ends the watch and reports the promises that it broke. It may be called again.
func (v *view) stop() {
	v.cancel()
	v.s.await(v.ended, v.method+" to return after its context ended")
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, fault := range v.faults {
		v.s.Errorf("%s", fault)
	}
	v.faults = nil
}

func (v *view) edit(f func()) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.expect(!v.returned, "a report came after %s had returned", v.method)
	f()
	select {
	case v.changed <- struct{}{}:
	default:
	}
}

func (v *view) expect(ok bool, format string, args ...any) {
	if !ok {
		v.faults = append(v.faults, fmt.Sprintf(format, args...))
	}
}

func (v *view) report(object string, apply func()) {
	v.edit(func() {
		v.expect(!v.busy[object], "%s was reported from two goroutines at once", object)
		v.busy[object] = true
	})
	v.during()
	v.edit(func() {
		delete(v.busy, object)
		apply()
	})
}

func (v *view) setPod(p backend.Status) {
	name := p.Pod.Name
	was := v.pods[name]
	v.pods[name] = p
	v.expect(!v.gone[name], "pod %s was reported after it had gone", name)
	v.expect(p.Record.Owner != "" && p.Record.State != "", "pod %q was reported without its record", name)
	v.expect(step(was.Record) <= step(p.Record), "pod %s went back from the record %+v to %+v", name, was.Record, p.Record)
	v.expect(!over(was.Phase) || over(p.Phase), "pod %s came back from %v to %v", name, was.Phase, p.Phase)
	v.expect(p.Cause == backend.Cause{} || over(p.Phase), "pod %s is %v with the cause %+v", name, p.Phase, p.Cause)
	if p.Phase == backend.Blocked || p.Phase == backend.Failed {
		v.expect(p.Reason != "", "pod %s is %v with no reason", name, p.Phase)
	}
	if first, ok := v.ready[name]; ok {
		v.expect(p.Pod == first || over(p.Phase), "pod %s changed its addresses, token or folder after it was Ready", name)
	} else if p.Phase == backend.Ready {
		v.ready[name] = p.Pod
		v.expect(isAddress(p.Pod.Address), "pod %s is Ready with the Address %q, want host:port", name, p.Pod.Address)
		v.expect(isAddress(p.Pod.DirectAddress), "pod %s is Ready with the DirectAddress %q, want host:port", name, p.Pod.DirectAddress)
		v.expect(p.Pod.LoaderAddress == "" || isAddress(p.Pod.LoaderAddress) && p.Pod.Token != "",
			"pod %s is Ready with the LoaderAddress %q, want none, or host:port and a token", name, p.Pod.LoaderAddress)
	}
}

func (v *view) setHeartbeat(h backend.Heartbeat) {
	was := v.heartbeats[h.Instance]
	v.heartbeats[h.Instance] = h
	v.expect(!v.gone[h.Instance], "heartbeat %s was reported after it had gone", h.Instance)
	v.expect(h.Scope == v.s.scope, "a watch of scope %s reported the heartbeat %+v", v.s.scope, h)
	// The suite's beats only rise.
	v.expect(was.Beat <= h.Beat && (h.Dead || !was.Dead), "a heartbeat went back from %+v to %+v", was, h)
}

// step is the number that a test put in Details to order a pod's records, or zero.
func step(r backend.Record) int {
	n, _ := strconv.Atoi(r.Details)
	return n
}

func over(p backend.Phase) bool { return p == backend.Failed || p == backend.Deleting }

func isAddress(address string) bool {
	host, port, err := net.SplitHostPort(address)
	n, _ := strconv.Atoi(port)
	return err == nil && host != "" && n > 0 && n < 1<<16
}

// await waits until cond, which runs under the lock, holds.
func (v *view) await(what string, cond func() bool) {
	v.s.Helper()
	timeout := time.After(v.s.Timeout)
	for {
		v.mu.Lock()
		ok, returned, cause := cond(), v.returned, v.cause
		v.mu.Unlock()
		if ok {
			return
		}
		if returned {
			v.s.Fatalf("%s returned %v while waiting for %s", v.method, cause, what)
		}
		select {
		case <-v.changed:
		case <-timeout:
			pods, heartbeats := v.all()
			v.s.Fatalf("waited %v for %s; the watch has reported %+v and %+v", v.s.Timeout, what, pods, heartbeats)
		}
	}
}

func (v *view) awaitPhase(name string, phase backend.Phase) (p backend.Status) {
	v.s.Helper()
	v.await(fmt.Sprintf("pod %s to be %v", name, phase), func() bool {
		p = v.pods[name]
		return p.Phase == phase
	})
	return p
}

func (v *view) awaitRecord(name string, r backend.Record) {
	v.s.Helper()
	v.await(fmt.Sprintf("pod %s to have the record %+v", name, r), func() bool { return v.pods[name].Record == r })
}

func (v *view) awaitPodGone(name string) {
	v.s.Helper()
	v.await("pod "+name+" to go", func() bool { return v.gone[name] })
}

func (v *view) awaitHeartbeat(h backend.Heartbeat) {
	v.s.Helper()
	v.await(fmt.Sprintf("the heartbeat %+v", h), func() bool { return v.heartbeats[h.Instance] == h })
}
