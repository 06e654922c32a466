package poolmgr_test

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

func endOf(w *world, err, sentinel error) poolmgr.EndError {
	w.Helper()
	wantError(w, err, sentinel)
	end, ok := errors.AsType[*poolmgr.EndError](err)
	if !ok {
		w.Fatalf("%v does not say how the pod ended", err)
	}
	return *end
}

func (m *instance) whyGone(f poolmgr.Function) poolmgr.EndError {
	m.w.Helper()
	pass(time.Second)
	_, err := m.try(context.Background(), existing(f))
	return endOf(m.w, err, poolmgr.ErrNoPod)
}

func removalOf(w *world, pod string) poolmgr.PodRemoved {
	w.Helper()
	for _, m := range w.instances {
		for _, e := range eventsOf[poolmgr.PodRemoved](m) {
			if e.Pod == pod && e.Reason != poolmgr.ReasonHandedOver {
				return e
			}
		}
	}
	w.Fatalf("pod %s was not removed", pod)
	return poolmgr.PodRemoved{}
}

func TestALeaseAnEventStatsAndALaterCallAgreeOnWhatAPodDiedOf(t *testing.T) {
	aloneAndAsReplicas(t, plain, func(w *world, a, b, c *instance) {
		for _, cause := range []backend.Cause{{Kind: backend.OutOfMemory}, {Kind: backend.Exited, ExitCode: 3}, {Kind: backend.NodeLost}, {Kind: backend.Disrupted}} {
			f := of("t", session(string(cause.Kind)))
			l := a.acquire(f)
			if pass(time.Second); cause.Kind == backend.Disrupted {
				w.cluster.Remove(l.Pod().Name)
			} else {
				w.cluster.Kill(l.Pod().Name, cause)
			}
			<-l.Done()
			l.Release()
			for _, end := range []poolmgr.EndError{endOf(w, l.Err(), poolmgr.ErrPodLost), b.whyGone(f), c.whyGone(f)} {
				equal(w, "the end", []any{end.Pod, end.Reason, end.Cause}, []any{l.Pod().Name, poolmgr.ReasonLost, cause})
			}
			e := removalOf(w, l.Pod().Name)
			equal(w, "the event", []any{e.Tenant, e.Reason, e.Cause}, []any{"t", poolmgr.ReasonLost, cause})
		}
		deaths := map[poolmgr.DeathCounts]bool{a.env().Deaths: true, b.env().Deaths: true, c.env().Deaths: true}
		equal(w, "whether the home has counted them", deaths[poolmgr.DeathCounts{OutOfMemory: 1, Exited: 1, NodeLost: 1, Disrupted: 1}], true)
	})
}

func TestACallToASessionThatHasGoneSaysWhy(t *testing.T) {
	aloneAndAsReplicas(t, plain, func(w *world, a, b, _ *instance) {
		f := session("s")
		_, err := a.try(w.Context(), existing(f))
		_, known := errors.AsType[*poolmgr.EndError](err)
		equal(w, "whether an end is made up", known, false)

		a.call(f)
		pass(5 * time.Minute)
		equal(w, "the reason", b.whyGone(f).Reason, poolmgr.ReasonIdle)

		held := a.acquire(f)
		a.Evict(f.Name)
		equal(w, "the reason", b.whyGone(f).Reason, poolmgr.ReasonEvicted)
		held.Release()

		f.MaxLife = time.Minute
		a.call(f)
		pass(time.Minute)
		end := b.whyGone(f)
		equal(w, "the end", []any{end.Reason, end.Cause.Kind}, []any{poolmgr.ReasonEndOfLife, backend.EndOfLife})
	})
}

func TestASharedPodIsReplacedBeforeTheEndOfItsLifeHoweverBusy(t *testing.T) {
	aloneAndAsReplicas(t, plain, func(w *world, a, b, _ *instance) {
		w.startsTake(time.Second)
		w.loadsTake(3 * time.Second)
		f := fn("f")
		f.MaxLife = time.Minute
		held, first := a.acquire(f), map[string]time.Time{}
		for range 3000 {
			pod := b.atOnce(f)
			if first[pod].IsZero() {
				first[pod] = time.Now()
			}
			between(w, "a pod's age", time.Since(first[pod]), 0, f.MaxLife)
			pass(100 * time.Millisecond)
		}
		between(w, "pods in five minutes", len(first), 5, 7)
		<-held.Done()
		equal(w, "the cause", endOf(w, held.Err(), poolmgr.ErrPodLost).Cause.Kind, backend.EndOfLife)
		equal(w, "the reason", removalOf(w, held.Pod().Name).Reason, poolmgr.ReasonEndOfLife)
		f.MaxLife = time.Millisecond
		a.fails(f, poolmgr.ErrInvalid, "MaxLife")
	})
}

func TestAnUnusedPodThatEndsWhileItsReplacementLoadsPassesOnItsIdleClock(t *testing.T) {
	aloneAndAsReplicas(t, plain, func(w *world, a, _, _ *instance) {
		f := fn("f")
		f.MaxLife, f.IdleTimeout = 20*time.Second, time.Minute
		w.loadsTake(11 * time.Second)
		a.call(f)
		pass(3 * time.Minute)
		w.wantPods(f.Name, 0)
	})
}

func TestTheReplacementOfAPodInUseIsNotTakenForIdle(t *testing.T) {
	aloneAndAsReplicas(t, plain, func(w *world, a, _, _ *instance) {
		f := fn("f")
		f.MaxLife, f.IdleTimeout = 5*time.Minute, time.Minute
		w.loadsTake(time.Second)
		a.call(f)
		for range 100 {
			pass(55 * time.Second)
			a.atOnce(f)
		}
	})
}

func TestAPodThatNobodyUsesIsNotReplacedForEver(t *testing.T) {
	aloneAndAsReplicas(t, plain, func(w *world, a, _, _ *instance) {
		for _, f := range []poolmgr.Function{limited("swapped", 0, 1), limited("rolled", 0, 2)} {
			f.MaxLife, f.IdleTimeout = 20*time.Second, time.Minute
			a.call(f)
			pass(3 * time.Minute)
			loads := w.loads()
			pass(time.Minute)
			equal(w, "loads", w.loads(), loads)
			w.wantPods(f.Name, 0)
		}
	})
}

func TestAnAdoptedPodIsNotReplacedWithoutItsSpec(t *testing.T) {
	withAndWithoutPeers(t, func(w *world, start starter) {
		cfg, f := poolmgr.Config{Handover: true, IdleTimeout: time.Hour, Quota: newQuotas(poolmgr.Quota{MaxPods: 1}).get}, of("t", fn("f"))
		f.MaxLife, f.Spec = time.Minute, "code"
		old := start(cfg)
		old.call(f)
		old.close()
		start(cfg)
		pass(2 * time.Minute)
		equal(w, "loads", w.loads(), 1)
	})
}

func TestAPodsLifeSurvivesAHandoverAndACrash(t *testing.T) {
	withAndWithoutPeers(t, func(w *world, start starter) {
		cfg, f := poolmgr.Config{Handover: true, IdleTimeout: 2 * time.Hour}, session("s")
		f.MaxLife = time.Hour
		first := start(cfg)
		pod, end := first.call(f), time.Now().Add(f.MaxLife)
		pass(10 * time.Minute)
		first.close()
		pass(10 * time.Minute)
		second := start(cfg)
		pass(10 * time.Minute)
		second.crash()
		third := start(cfg)
		pass(time.Until(end) - time.Second)
		w.wantExists(pod, true)
		pass(time.Second)
		w.wantExists(pod, false)
		equal(w, "the reason", third.whyGone(f).Reason, poolmgr.ReasonEndOfLife)
	})
}

func TestLabelsAreOnThePodBeforeItsCodeLoads(t *testing.T) {
	aloneAndAsReplicas(t, plain, func(w *world, a, b, c *instance) {
		want, f := map[string]string{"example.com/egress": "none", "plan": ""}, of("t", fn("f"))
		var err error
		f.Labels, err = poolmgr.NewLabels(want)
		must(w, err)
		for _, m := range []*instance{a, b, c} {
			m.setHook(func(_ context.Context, _ fake.Call, do func() error) error {
				time.Sleep(time.Second)
				return do()
			})
		}
		w.onLoad(func(_ context.Context, pod backend.Pod, _ poolmgr.Function) error {
			if got := w.cluster.Labels(pod.Name); got.Tenant != "t" || len(got.Own) != 2 || got.Own["example.com/egress"] != "none" {
				w.Errorf("the code loads beside the labels %v", got)
			}
			return nil
		})
		b.call(f)
		equal(w, "loads", w.loads(), 1)

		f.Name = "g"
		for _, f.Labels = range []poolmgr.Labels{"poolmgr.dev/tenant=other", "a", "a=b,a=c", "a b=c", "a=b/c", "/a=b", "A.b/c=d", "a=" + poolmgr.Labels(strings.Repeat("x", 64)), "a=b,"} {
			b.fails(f, poolmgr.ErrInvalid, "Function.Labels")
		}
		_, err = poolmgr.NewLabels(map[string]string{"user": "x,egress=all"})
		wantError(w, err, poolmgr.ErrInvalid, "x,egress=all")
		w.wantPods("g", 0)
	})
}

func TestLoadSaysWhetherAFunctionLoadsAndUsesUpNoPod(t *testing.T) {
	aloneAndAsReplicas(t, plain, func(w *world, a, b, c *instance) {
		once, full := inMode("once", poolmgr.SingleUse), limited("full", 1, 1)
		must(w, a.Load(w.Context(), once))
		must(w, b.Load(w.Context(), once))
		c.call(once)
		equal(w, "loads", w.loads(), 1)

		for _, f := range []poolmgr.Function{full, fn("shared")} {
			a.acquire(f)
			equal(w, "the time to load what is loaded", timed(func() { must(w, a.Load(w.Context(), f)) }), 0)
		}
		w.onLoad(func(context.Context, backend.Pod, poolmgr.Function) error { return errInjected })
		err := b.Load(w.Context(), fn("broken"))
		wantError(w, err, errInjected, "broken")
		equal(w, "the reason", endOf(w, err, poolmgr.ErrLoadFailed).Reason, poolmgr.ReasonLoadFailed)
	})
}

func TestAFunctionsOutputCanBeReadAndFollowedThroughAnyReplica(t *testing.T) {
	aloneAndAsReplicas(t, plain, func(w *world, a, b, c *instance) {
		f := of("t", session("s"))
		read := func(m *instance, opts poolmgr.OutputOptions) string {
			r, err := m.ReadOutput(w.Context(), f, opts)
			must(w, err)
			defer r.Close()
			text, err := io.ReadAll(r)
			must(w, err)
			return string(text)
		}
		_, err := b.ReadOutput(w.Context(), f, poolmgr.OutputOptions{})
		wantError(w, err, poolmgr.ErrNoPod)
		pod := a.call(f)
		w.cluster.Print(pod, "one\ntwo\n")
		equal(w, "the output", read(b, poolmgr.OutputOptions{}), "one\ntwo\n")
		pass(time.Second)
		equal(w, "the last line", read(c, poolmgr.OutputOptions{Pod: pod, Lines: 1}), "two\n")
		_, err = c.ReadOutput(w.Context(), of("other", f), poolmgr.OutputOptions{Pod: pod})
		wantError(w, err, poolmgr.ErrNoPod)

		time.AfterFunc(time.Second, func() {
			w.cluster.Print(pod, "three\n")
			w.cluster.Kill(pod, backend.Cause{Kind: backend.Exited})
		})
		equal(w, "what was followed", read(c, poolmgr.OutputOptions{Follow: true}), "one\ntwo\nthree\n")
	})
}

// A secretive Specializer's functions print their Spec, which is their secret.
type secretive struct{ w *world }

func (s secretive) Specialize(ctx context.Context, pod backend.Pod, f poolmgr.Function) error {
	if s.w.cluster.Print(pod.Name, "too early\nthe key is "+f.Spec.(string)+"\n"); f.Name == "broken" {
		return errInjected
	}
	return s.w.specialize(ctx, pod, f)
}

func (secretive) Redact(_ context.Context, f poolmgr.Function, output string) (string, error) {
	if f.Name == "unredactable" {
		return output, errInjected
	}
	return strings.ReplaceAll(output, f.Spec.(string), "[redacted]"), nil
}

func TestAFailedLoadAndADeathCarryTheLastLinesWithNoSecret(t *testing.T) {
	const want = "the key is [redacted]"
	aloneAndAsReplicas(t, func() poolmgr.Config { return poolmgr.Config{OutputLines: 1, Logger: unlogged} }, func(w *world, a, b, c *instance) {
		for _, m := range []*instance{a, b, c} {
			must(w, m.SetEnvironment(poolmgr.Environment{Name: "env", Specializer: secretive{w}}))
		}
		secret := func(f poolmgr.Function) poolmgr.Function {
			f.Spec = "sesame"
			return f
		}
		for _, m := range []*instance{a, b, c} {
			err := m.Load(w.Context(), secret(fn("broken")))
			equal(w, "the output", endOf(w, err, poolmgr.ErrLoadFailed).Output, want)
			contains(w, err.Error(), want)
		}
		for name, want := range map[string]string{"one": want, "two": want, "three": want, "unredactable": ""} {
			f := secret(session(name))
			pod := b.call(f)
			w.cluster.Kill(pod, backend.Cause{Kind: backend.Exited, ExitCode: 1})
			equal(w, "the output", []string{b.whyGone(f).Output, removalOf(w, pod).Output}, []string{want, want})
		}

		var err error
		for f := secret(fn("dying")); err == nil; pass(100 * time.Millisecond) {
			var l *poolmgr.Lease
			if l, err = b.try(w.Context(), f); err == nil {
				l.Release()
				w.cluster.Kill(l.Pod().Name, backend.Cause{Kind: backend.OutOfMemory})
			}
		}
		end := endOf(w, err, poolmgr.ErrLoadFailed)
		equal(w, "the end", []any{end.Cause.Kind, end.Output}, []any{backend.OutOfMemory, want})
	})
}

func TestASecretThatIsCutInTwoIsNotShown(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{OutputLines: 2, Logger: unlogged}, poolmgr.Environment{Specializer: secretive{w}})
		f, padding := session("s"), strings.Repeat("x", 2048-len("same\n\n"))
		f.Spec = "sesame"
		for printed, want := range map[string]string{
			"sesame\n" + padding + "\n":                             padding,
			strings.Repeat("x", 1<<20-len("\nsesa")) + "\nsesame\n": "",
		} {
			pod := m.call(f)
			pass(time.Minute)
			w.cluster.Print(pod, printed)
			w.cluster.Kill(pod, backend.Cause{Kind: backend.Exited})
			equal(w, "the output", m.whyGone(f).Output, want)
		}
	})
}

func TestAFeatureThatTheBackendLacksSaysSo(t *testing.T) {
	inWorld(t, func(w *world) {
		cfg := poolmgr.Config{Backend: struct{ backend.Backend }{w.cluster}, Specializer: poolmgr.SpecializerFunc(w.specialize), Environments: []poolmgr.Environment{{Name: "env"}}, OutputLines: 1}
		_, err := poolmgr.New(w.Context(), cfg)
		wantError(w, err, poolmgr.ErrInvalid, "backend.OutputReader")
		cfg.OutputLines = 0
		m, err := poolmgr.New(w.Context(), cfg)
		must(w, err)
		defer m.Close(context.Background())
		f := of("t", fn("f"))
		must(w, m.Load(w.Context(), f))
		_, err = m.ReadOutput(w.Context(), f, poolmgr.OutputOptions{})
		wantError(w, err, poolmgr.ErrInvalid, "backend.OutputReader")
		f.Labels = "a=b"
		wantError(w, m.Load(w.Context(), f), poolmgr.ErrInvalid, "backend.Labeler")
	})
}

func TestStatsSayWhatAFunctionsPodsKeepDyingOf(t *testing.T) {
	inWorld(t, func(w *world) {
		m, cause := w.start(poolmgr.Config{}), backend.Cause{Kind: backend.Exited, ExitCode: 3}
		for range 4 {
			l := m.acquire(fn("f"))
			w.cluster.Kill(l.Pod().Name, cause)
			<-l.Done()
			l.Release()
		}
		equal(w, "the cause", m.Stats().Functions[0].LastCause, cause)
	})
}

func FuzzALabelStaysOneLabel(f *testing.F) {
	f.Add("example.com/plan", "free")
	f.Add("a", "b,poolmgr.dev/scope=c")
	f.Fuzz(func(t *testing.T, key, value string) {
		labels, err := poolmgr.NewLabels(map[string]string{key: value})
		if err == nil && (string(labels) != key+"="+value || strings.ContainsAny(key+value, ",= ") || strings.HasPrefix(key, "poolmgr.dev/")) {
			t.Errorf("%q and %q gave %q", key, value, labels)
		}
	})
}
