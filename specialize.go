package poolmgr

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/claim"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/health"
	"github.com/poolmgr/poolmgr/internal/writer"
)

var (
	errPodGone  = errors.New("the pod was gone before it was used")
	errUnmarked = errors.New("the backend did not record the claim")
	errUnwanted = errors.New("the pod is no longer wanted")
)

// An attempt loads one function into one pod. Its goroutine owns it.
type attempt struct {
	m        *manager
	pod      *pod
	line     claim.Line
	replaces *pod // an outdated pod that drains once this one serves, or nil
	fn       Function
	env      *Environment
	loader   Specializer
	mark     *backend.Record // nil if nobody waits for that
	began    instant         // when the wait for a pod did
	late     bool            // a caller waits, and found no warm pod
	// impatience is how long a runtime that is not listening is waited for while there is another pod.
	impatience time.Duration
	event      Specialization
	output     string       // the pod's last lines, if it has failed
	blame      health.Blame // if event has an error
}

// specialize starts loading a function into a warm pod.
func (m *manager) specialize(f *function, p *pod, l claim.Line) {
	if f.tenancy.over() {
		f.task.MarkDirty()
		return
	}
	a := &attempt{m: m, pod: p, line: l, env: f.pool.env, loader: f.pool.env.Specializer, began: m.now}
	a.event = Specialization{Tenant: f.Tenant, Function: f.Name, Version: f.Version, Environment: f.Environment, Pod: p.info.Name}
	if l == claim.Roll {
		if a.replaces = f.outdated.Late(); !f.called { // it was adopted, so its Spec is unknown
			m.fleet.drain(a.replaces, f.replaced(a.replaces))
			return
		}
	}
	if m.replicas != nil {
		if a.loader = m.replicas.loads.specializer(f, p); a.loader == nil {
			return
		}
	}
	ctx, cancel := context.WithCancelCause(a.prepare(f))
	a.mark = m.fleet.claim(p, f, cancel)
	f.pool.beginLoad(p, l, a.late)
	m.wg.Go(func() {
		defer cancel(nil)
		defer context.AfterFunc(m.ctx, func() { cancel(ErrClosed) })()
		err := a.run(ctx)
		if err != nil && m.cfg.OutputLines > 0 && a.worthExamining(err) {
			a.output = m.lastLines(a.event.Pod, a.loader, a.fn)
		}
		m.lock()
		defer m.unlock()
		a.finish(err)
	})
}

// run marks the pod and loads the function. The address goes out only when both have succeeded, so
// a pod that is recorded as warm has never served a request.
func (a *attempt) run(ctx context.Context) error {
	if a.mark == nil {
		return a.load(ctx)
	}
	both, either := errgroup.WithContext(ctx)
	if a.fn.Labels != "" {
		both.SetLimit(1) // a network policy must know the pod before its code runs
	}
	both.Go(func() error { return a.markClaimed(either) })
	both.Go(func() error { return a.load(either) })
	err := both.Wait()
	// Another home keeps only a pod that is recorded as serving, so none may have state before that.
	if a.mark.State = backend.StateServing; err == nil && a.m.replicas != nil && a.fn.Mode == Stateful {
		err = a.markClaimed(ctx)
	}
	return err
}

// worthExamining reports whether the pod's own words could explain an error.
func (a *attempt) worthExamining(err error) bool {
	a.m.lock()
	defer a.m.mu.Unlock()
	return (a.pod.reason == "" || a.pod.dead()) && !errors.Is(err, errPodGone) && !errors.Is(err, errUnmarked)
}

// prepare reads what the attempt needs of the function and its first waiter, and returns a
// context with that waiter's values.
func (a *attempt) prepare(f *function) context.Context {
	f.mu.Lock()
	defer f.mu.Unlock()
	a.fn = asFunction(f.key, f.asked, f.spec)
	a.impatience = 2 * time.Second << (2 * f.health.BadPods())
	values := context.Background()
	if first := f.waiters.first(); first != nil {
		values = context.WithoutCancel(first.ctx)
		if first.deadline != 0 {
			a.impatience = min(a.impatience, max((first.deadline-a.m.now)/3, 100*time.Millisecond))
		}
		if a.event.ColdStart = a.line != claim.Roll; a.event.ColdStart {
			a.began, a.late = max(f.claim.Since, first.since), f.claim.Round != a.m.round
			a.event.Wait = a.m.now - a.began
		}
	}
	if f.health.BadPods() == health.MaxBadPods-1 {
		a.impatience = format.Longest
	}
	return values
}

// timed returns a function that adds the time since now to took.
func (a *attempt) timed(took *time.Duration) func() {
	began := a.m.clock()
	return func() { *took += a.m.clock() - began }
}

// markClaimed records the claim in the backend.
func (a *attempt) markClaimed(ctx context.Context) error {
	defer a.timed(&a.event.Mark)()
	switch status, err := a.m.fleet.writer.Mark(ctx, a.pod.writes, *a.mark); {
	case err == nil && status.Phase < backend.Failed:
		return nil
	case err == nil:
		return fmt.Errorf("%w: %v: %s", errPodGone, status.Phase, status.Reason)
	case writer.Answered(err):
		return fmt.Errorf("%w: %v", errPodGone, err)
	default:
		return fmt.Errorf("%w: %v", errUnmarked, err)
	}
}

// load calls the Specializer, and again for as long as it surely has not started.
func (a *attempt) load(ctx context.Context) error {
	if a.fn.Labels != "" && ctx.Err() != nil { // the mark has failed
		return context.Cause(ctx)
	}
	defer a.timed(&a.event.Load)()
	timeout := a.env.SpecializeTimeout
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, tookTooLong(timeout))
	defer cancel()
	for began := a.m.clock(); ; {
		err := callSpecializer(ctx, a.loader, a.pod.info, a.fn)
		if !errors.Is(err, ErrNotStarted) || errors.Is(err, ErrBadPod) {
			return err
		}
		// The pause is a small part of the wait so far, so a late start is noticed within milliseconds.
		waited := a.m.clock() - began
		if waited >= timeout/3 || waited >= a.impatience && a.hasAlternative() ||
			!sleep(ctx, max(min(waited/8, 5*time.Millisecond), waited/100, time.Millisecond)) {
			return fmt.Errorf("still failing after %v: %w", waited.Round(time.Millisecond), err)
		}
	}
}

func tookTooLong(timeout time.Duration) error {
	return fmt.Errorf("it took longer than Environment.SpecializeTimeout, %v", timeout)
}

// hasAlternative reports whether another pod would serve better. Once its callers have left, a
// cold start is in no hurry: this pod may be listening by their next try.
func (a *attempt) hasAlternative() bool {
	a.m.lock()
	defer a.m.mu.Unlock()
	current, previous := a.pod.pool.templates.current, a.pod.pool.templates.previous
	return previous != nil && !current.health.Reached(health.Loading) ||
		current.warm.Len() > 0 && (!a.event.ColdStart || a.pod.function.waiters.len() > 0)
}

func callSpecializer(ctx context.Context, s Specializer, pod backend.Pod, fn Function) error {
	_, err := shield(ctx, "the Specializer", func() (any, error) { return nil, s.Specialize(ctx, pod, fn) })
	return err
}

// finish puts the pod to use or has it go, and tells the function and the pool what that means.
func (a *attempt) finish(err error) {
	m, p, f, pool := a.m, a.pod, a.pod.function, a.pod.pool
	a.event.Total, a.event.Canceled = m.now-a.began, p.reason != "" && p.reason != ReasonLost
	reason := a.diagnose(err)
	m.report.emit(a.event)
	pool.endLoad(a)
	switch err := a.event.Err; {
	case err == nil:
		m.report.log(slog.LevelDebug, "specialized", "tenant", f.Tenant, "function", f.Name, "version", f.Version, "environment", f.Environment, "pod", p.info.Name, "took", a.event.Total)
		m.fleet.endLoad(p, "")
		if f.loaded(p, a) {
			m.fleet.drain(a.replaces, f.replaced(a.replaces))
		}
		return
	case !a.event.Canceled:
		m.report.warn("specialization failed", f.Environment, "tenant", f.Tenant, "function", f.Name, "version", f.Version, "pod", p.info.Name, "error", err)
		told := f.loadFailed(a)
		switch {
		case a.blame == health.GonePod:
			pool.templates.failed(p, health.Staying, fmt.Errorf("pod %s: %w", p.info.Name, err))
		case a.blame == health.DeafPod && p.dead() && !p.template.health.Reached(health.Loading):
			pool.templates.failed(p, health.Staying, fmt.Errorf("pod %s failed: %s", p.info.Name, p.status.Reason))
		case a.blame == health.DeafPod, a.blame == health.BadPod:
			pool.templates.doubt(p, err, told)
		}
	}
	m.fleet.endLoad(p, reason)
}

// diagnose sets the attempt's error and whose fault it is, from what the Specializer, the backend
// and the watch have said. It returns why the pod must go, if it must.
func (a *attempt) diagnose(err error) Reason {
	p := a.pod
	switch {
	case a.event.Canceled:
		err = errUnwanted
	case errors.Is(err, errPodGone):
	case p.dead() && (errors.Is(err, ErrNotStarted) || errors.Is(err, errUnwanted)):
		err = fmt.Errorf("%w: %s", ErrNotStarted, p.status.Reason) // the Specializer had not got through
	case p.dead():
		err = fmt.Errorf("%w: %s", ErrBadPod, p.status.Reason)
	case p.reason != "":
		err = errPodGone
	}
	switch a.event.Err = err; {
	case errors.Is(err, errPodGone):
		a.blame = health.GonePod
		return ReasonLost
	case errors.Is(err, errUnmarked):
		a.blame = health.Unrecorded
	case errors.Is(err, ErrBadPod):
		a.blame = health.BadPod
	case errors.Is(err, ErrNotStarted):
		a.blame = health.DeafPod
	}
	switch {
	case p.reason == ReasonHandedOver:
		return ReasonClosed // it is half-specialized
	case p.reason == "" && err != nil:
		return ReasonLoadFailed
	}
	return p.reason
}

// sleep reports whether the whole duration passed before the context ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}
