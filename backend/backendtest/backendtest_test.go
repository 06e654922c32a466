package backendtest

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

// A recorder stands in for a test, so that a check can fail without failing the real one.
type recorder struct {
	testing.TB
	failures []string
	cleanups []func()
}

func (r *recorder) Cleanup(f func()) { r.cleanups = append(r.cleanups, f) }
func (r *recorder) Errorf(format string, args ...any) {
	r.failures = append(r.failures, fmt.Sprintf(format, args...))
}

func (r *recorder) Fatalf(format string, args ...any) {
	r.Errorf(format, args...)
	runtime.Goexit()
}

// failures runs one check in virtual time, and returns its complaints.
func failures(t *testing.T, check func(*suite), defect func(*broken)) (all string) {
	synctest.Test(t, func(t *testing.T) {
		b := &broken{Backend: fake.New()}
		defect(b)
		r := &recorder{TB: t}
		r.Cleanup(func() {
			cause := backend.Cause{Kind: backend.Exited, ExitCode: 3}
			check(newSuite(r, Config{
				Backend: b, Labels: b.Labels, CrashCause: cause,
				Crash: func(p backend.Pod) { b.Kill(p.Name, cause) },
				Print: func(p backend.Pod, text string) { b.Print(p.Name, text) },
			}))
		})
		for n := 1; n > 0; n = len(r.cleanups) {
			next := r.cleanups[n-1]
			r.cleanups = slices.Delete(r.cleanups, n-1, n)
			var wg sync.WaitGroup
			wg.Go(next)
			wg.Wait()
		}
		if left := len(b.Pods()) + len(b.Heartbeats()); left > 0 {
			r.Errorf("the check left %d objects", left)
		}
		all = strings.Join(r.failures, "\n")
	})
	return all
}

// broken is the fake with one defect.
type broken struct {
	*fake.Backend
	update  func(*backend.UpdateRequest)
	delete  func(*backend.DeleteRequest)
	watcher func(w *backend.Watcher, real backend.Watcher)
	replace func(*backend.Table)
	seen    func(real func(backend.Table)) func(backend.Table)
	list    func(*[]backend.Status, *[]backend.Heartbeat)
	label   func(*backend.UpdateRequest, *backend.Labels)
	output  func(*backend.OutputRequest)
}

func (b *broken) UpdatePod(ctx context.Context, req backend.UpdateRequest) (backend.Status, error) {
	if b.update != nil {
		b.update(&req)
	}
	return b.Backend.UpdatePod(ctx, req)
}

func (b *broken) DeletePod(ctx context.Context, req backend.DeleteRequest) error {
	if b.delete != nil {
		b.delete(&req)
	}
	return b.Backend.DeletePod(ctx, req)
}

func (b *broken) Watch(ctx context.Context, scope string, w backend.Watcher) error {
	if b.watcher != nil {
		b.watcher(&w, w)
	}
	return b.Backend.Watch(ctx, scope, w)
}

func hides(op fake.Op, sentinel error) func(*broken) {
	return func(b *broken) {
		b.SetHook(func(_ context.Context, call fake.Call, do func() error) error {
			if err := do(); call.Op != op || !errors.Is(err, sentinel) {
				return err
			}
			return nil
		})
	}
}

func TestASlowBackendPassesAndIsLeftEmpty(t *testing.T) {
	for _, c := range slices.Concat(checks, replicatedChecks, labelChecks, outputChecks) {
		if got := failures(t, c.run, func(b *broken) {
			b.SetLag(2 * time.Second)
			b.SetStart(func(backend.CreateRequest) fake.Start { return fake.Start{Delay: 5 * time.Second} })
		}); got != "" {
			t.Errorf("%s: %s", c.name, got)
		}
	}
}

// A defect is a way to break the fake, with the check that must catch it and what that must say.
type defect struct {
	name   string
	check  func(*suite)
	want   string
	defect func(*broken)
}

func TestABrokenBackendIsCaught(t *testing.T) {
	for _, tc := range slices.Concat([]defect{
		{"a delete ignores the state", checkConditions, "DeletePod on condition of another state", func(b *broken) {
			b.delete = func(req *backend.DeleteRequest) { req.If.State = "" }
		}},
		{"an update reads and then writes", checkRacingUpdates, "4 calls won", func(b *broken) {
			b.update = func(req *backend.UpdateRequest) {
				if req.If.Holds(b.Statuses()[0].Record) {
					time.Sleep(time.Millisecond)
					req.If.State = ""
				}
			}
		}},
		{"long names are cut short", checkAwkwardValues, "UpdatePod returned", func(b *broken) {
			b.update = func(req *backend.UpdateRequest) { req.Record.Function = fmt.Sprintf("%.63s", req.Record.Function) }
		}},
		{"a delete ignores the scope", checkScopes, "DeletePod from another scope", func(b *broken) {
			b.delete = func(req *backend.DeleteRequest) { req.Scope = b.Heartbeats()[0].Scope }
		}},
		{"a watch syncs before it has reported", checkSync, "a new watch reports", func(b *broken) {
			b.SetLag(time.Second)
			b.watcher = func(w *backend.Watcher, real backend.Watcher) { real.Synced(); w.Synced = func() {} }
		}},
		{"a watch drops deletes", checkPodLife, "to go", func(b *broken) {
			b.watcher = func(w *backend.Watcher, _ backend.Watcher) { w.PodGone = func(string) {} }
		}},
		{"a watch repeats an old state", checkOrder, "went back", func(b *broken) {
			b.watcher = func(w *backend.Watcher, real backend.Watcher) {
				var last backend.Heartbeat
				w.Heartbeat = func(h backend.Heartbeat) {
					if real.Heartbeat(h); h.Beat == 5 {
						real.Heartbeat(last)
					}
					last = h
				}
			}
		}},
		{"an IPv6 address has no brackets", checkPodLife, "want host:port", func(b *broken) {
			b.SetAddresses(func(n int) string { return fmt.Sprintf("fd00::%d:8888", n) })
		}},
		{"a dead heartbeat seems to renew", checkMarkDead, "RenewHeartbeat of a dead", hides(fake.OpRenewHeartbeat, backend.ErrConflict)},
		{"an owner's heartbeat seems to go", checkOwnership, "a new pod's owner", hides(fake.OpDeleteHeartbeat, backend.ErrConflict)},
	}, replicatedDefects, extraDefects) {
		t.Run(tc.name, func(t *testing.T) {
			if got := failures(t, tc.check, tc.defect); !strings.Contains(got, tc.want) {
				t.Errorf("the suite said %q, want %q in it", got, tc.want)
			}
		})
	}
}
