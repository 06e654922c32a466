package poolmgr

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/claim"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/health"
	"github.com/poolmgr/poolmgr/internal/keepalive"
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
	mark     backend.Record
	began    instant // when the wait for a pod did
	late     bool    // a caller waits, and found no warm pod
	// impatience is how long a runtime that is not listening is waited for while there is another pod.
	impatience time.Duration
	event      Specialization
	blame      health.Blame // if event has an error
}

// specialize starts loading a function into a warm pod.
func (m *manager) specialize(f *function, p *pod, l claim.Line) {
	a := &attempt{m: m, pod: p, line: l, env: f.pool.env, loader: f.pool.env.Specializer, began: m.now}
	a.event = Specialization{Function: f.name, Version: f.version, Environment: f.environment, Pod: p.info.Name}
	if l == claim.Roll {
		if a.replaces = f.outdated.Late(); !f.called { // it was adopted, so its Spec is unknown
			m.fleet.drain(a.replaces, ReasonOutdated)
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
		// The address goes out only when both have succeeded, so a pod that is recorded as warm
		// has never served a request.
		both, either := errgroup.WithContext(ctx)
		both.Go(func() error { return a.timed(either, &a.event.Load, a.load) })
		both.Go(func() error { return a.timed(either, &a.event.Mark, a.markClaimed) })
		err := both.Wait()
		// Another home keeps only a pod that is recorded as serving, so none may have state before that.
		if a.mark.State = backend.StateServing; err == nil && m.replicas != nil && a.fn.Mode == Stateful {
			err = a.timed(ctx, &a.event.Mark, a.markClaimed)
		}
		m.lock()
		defer m.unlock()
		a.finish(err)
	})
}

// prepare reads what the attempt needs of the function and its first waiter, and returns a
// context with that waiter's values.
func (a *attempt) prepare(f *function) context.Context {
	f.mu.Lock()
	defer f.mu.Unlock()
	a.fn = f.asFunction(f.asked, f.spec)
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

func (a *attempt) timed(ctx context.Context, took *time.Duration, work func(context.Context) error) error {
	began := a.m.clock()
	defer func() { *took += a.m.clock() - began }()
	return work(ctx)
}

// markClaimed records the claim in the backend.
func (a *attempt) markClaimed(ctx context.Context) error {
	switch status, err := a.m.fleet.writer.Mark(ctx, a.pod.writes, a.mark); {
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

// callSpecializer shields the Manager from a Specializer that panics, returns an error that
// would, or ignores its context.
func callSpecializer(ctx context.Context, s Specializer, pod backend.Pod, fn Function) error {
	result := make(chan error, 1)
	go func() {
		err := errors.New("the Specializer ended its goroutine")
		defer func() {
			if value := recover(); value != nil {
				err = fmt.Errorf("the Specializer or its error panicked: %v\n%s", value, debug.Stack())
			}
			result <- err
		}()
		if err = s.Specialize(ctx, pod, fn); err != nil && isNil(err) {
			err = fmt.Errorf("the Specializer returned a nil %T as its error; return a plain nil for success", err)
		} else if err != nil {
			_, _ = err.Error(), errors.Is(err, errUnwanted) // runs every method that the Manager will
		}
	}()
	select {
	case err := <-result:
		if err == nil || ctx.Err() == nil {
			return err
		}
	case <-ctx.Done():
		select {
		case <-result:
		case <-time.After(100 * time.Millisecond): // it is left to itself, and its pod is deleted
		}
	}
	return context.Cause(ctx)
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
		m.report.log(slog.LevelDebug, "specialized", "function", f.name, "version", f.version, "environment", f.environment, "pod", p.info.Name, "took", a.event.Total)
		m.fleet.endLoad(p, "")
		if f.loaded(p, a) {
			m.fleet.drain(a.replaces, ReasonOutdated)
		}
		return
	case !a.event.Canceled:
		m.report.warn("specialization failed", f.environment, "function", f.name, "version", f.version, "pod", p.info.Name, "error", err)
		told := f.loadFailed(p, a.blame, err)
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

// loaded notes a pod that has begun to serve, and reports whether the one that its attempt replaces
// must now drain. The attempt is nil if another instance loaded it.
func (f *function) loaded(p *pod, a *attempt) (replaced bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.warmedUp, p.use.batch = true, f.health.Loaded(f.pool.now)
	if f.history == nil && f.pool.cfg.KeepAlive != nil {
		f.history = new(keepalive.History)
	}
	if a == nil {
		return false
	}
	if f.outlook.Loaded(f.pool.now, a.event.Total-a.event.Wait); a.event.ColdStart {
		f.coldStarts++
	}
	if old := a.replaces; old != nil && old.Slot().InService() && !old.Slot().Spent() {
		f.serving.Replace(old, p)
		return true
	}
	return false
}

// loadFailed backs the function off, and reports whether its callers are to be told.
func (f *function) loadFailed(p *pod, blame health.Blame, err error) (told bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	kind := ErrCannotStart
	if blame <= health.BadPod {
		kind = ErrLoadFailed
	}
	f.health.LoadFailed(f.pool.now, blame, fmt.Errorf("%w: pod %s: %w", kind, p.info.Name, err), f.pool.random)
	f.task.MarkDirty()
	return f.health.Allowance(f.pool.now, false).Refusal != nil
}

// lost counts a serving pod's loss against the function. A single-use pod that has had its lease
// owes nothing more. The cause is nil for a Discard, which callers are not failed for.
func (f *function) lost(p *pod, cause error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	now, loadedAt := f.pool.now, p.life.Since()
	if cause != nil {
		cause = fmt.Errorf("%w: pod %s was lost %v after it loaded: %w", ErrLoadFailed, p.info.Name, (now - loadedAt).Round(time.Millisecond), cause)
	}
	if !p.Slot().Spent() && p.adoptedFrom == "" {
		f.health.Lost(now, loadedAt, p.use.batch, cause, f.pool.random)
	}
}

// replaceHung reports whether a pod that does not answer may be replaced now.
func (f *function) replaceHung() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.limits.mode == Shared && f.health.ReplaceHung(f.pool.now, f.pool.random)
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
