package loader_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/loader"
)

// A slowSource's calls each wait for the test. Redact stands in for a load, since it asks the same
// Source and needs no network, which synctest cannot wait for.
type slowSource struct {
	poolmgr.Redactor
	calls chan sourceCall
}

type sourceCall struct {
	ctx    context.Context
	answer chan func() error
}

func newSlowSource(share bool) slowSource {
	calls := make(chan sourceCall, 10)
	s, _ := loader.New(loader.Config{ShareSource: share, Source: func(ctx context.Context, _ poolmgr.Function) (loader.Code, error) {
		c := sourceCall{ctx, make(chan func() error, 1)}
		calls <- c
		select {
		case answer := <-c.answer:
			return loader.Code{Env: map[string]string{"KEY": "swordfish"}}, answer()
		case <-ctx.Done():
			return loader.Code{}, ctx.Err()
		}
	}})
	return slowSource{s.(poolmgr.Redactor), calls}
}

// ask returns once the load is waiting. Its result is nil only if it got the Source's code.
func (s slowSource) ask(ctx context.Context, fn poolmgr.Function) <-chan error {
	result := make(chan error, 1)
	go func() {
		text, err := s.Redact(ctx, fn, "swordfish")
		if err == nil && text != "[redacted]" {
			err = fmt.Errorf("it got other code, and left %q", text)
		}
		result <- err
	}()
	synctest.Wait()
	return result
}

func (s slowSource) wantCalls(t *testing.T, want int) {
	t.Helper()
	if len(s.calls) != want {
		t.Fatalf("the Source has %d new calls, want %d", len(s.calls), want)
	}
}

func wantResults(t *testing.T, want error, results ...<-chan error) {
	t.Helper()
	for _, result := range results {
		if err := <-result; !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
	}
}

var shared = poolmgr.Function{Name: "f"}

func TestLoadsOfOneFunctionShareACallWhoseAnswerIsNotKept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSlowSource(true)
		for _, answer := range []error{nil, poolmgr.ErrNotStarted, nil} {
			first, second := s.ask(t.Context(), shared), s.ask(t.Context(), poolmgr.Function{Name: "f", MaxPods: 2})
			s.wantCalls(t, 1)
			(<-s.calls).answer <- func() error { return answer }
			wantResults(t, answer, first, second)
		}
	})
}

func TestOtherFunctionsShareNoCallAndNorDoesAnyByDefault(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, plain := newSlowSource(true), newSlowSource(false)
		for _, fn := range []poolmgr.Function{shared, {Name: "g"}, {Name: "f", Tenant: "t"}, {Name: "f", Version: "2"}, {Name: "f", Environment: "e"}} {
			s.ask(t.Context(), fn)
			plain.ask(t.Context(), shared)
		}
		s.wantCalls(t, 5)
		plain.wantCalls(t, 5)
	})
}

func TestASharedCallIsCancelledOnlyWhenEveryLoadHasLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSlowSource(true)
		ctx, cancel := context.WithCancel(t.Context())
		first, second := s.ask(ctx, shared), s.ask(t.Context(), shared)
		cancel()
		wantResults(t, context.Canceled, first)
		third := s.ask(t.Context(), shared)
		s.wantCalls(t, 1)
		(<-s.calls).answer <- func() error { return nil }
		wantResults(t, nil, second, third)

		ctx, cancel = context.WithCancel(t.Context())
		first, second = s.ask(ctx, shared), s.ask(ctx, shared)
		cancel()
		wantResults(t, context.Canceled, first, second)
		if (<-s.calls).ctx.Err() == nil {
			t.Error("the call goes on for nobody")
		}
	})
}

func TestACallThatOutlastedALoadIsJoinedByNoMore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSlowSource(true)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		first, second := s.ask(ctx, shared), s.ask(t.Context(), shared)
		wantResults(t, context.DeadlineExceeded, first)
		third := s.ask(t.Context(), shared)
		s.wantCalls(t, 2)
		for _, result := range []<-chan error{second, third} {
			(<-s.calls).answer <- func() error { return nil }
			wantResults(t, nil, result)
		}
	})
}

func TestASharedCallThatNeverReturnsFailsItsLoads(t *testing.T) {
	for text, answer := range map[string]func() error{
		"panicked: oops":      func() error { panic("oops") },
		"ended its goroutine": func() error { runtime.Goexit(); return nil },
	} {
		synctest.Test(t, func(t *testing.T) {
			s := newSlowSource(true)
			results := []<-chan error{s.ask(t.Context(), shared), s.ask(t.Context(), shared)}
			(<-s.calls).answer <- answer
			for _, result := range results {
				if err := <-result; err == nil || !strings.Contains(err.Error(), text) {
					t.Errorf("got %v, want an error with %q", err, text)
				}
			}
		})
	}
}
