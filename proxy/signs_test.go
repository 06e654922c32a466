package proxy

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"strings"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
)

func TestAPodThatNeverAnswersIsReplaced(t *testing.T) {
	r := newRig(t, Target{Timeout: 100 * time.Millisecond}, func(_ http.ResponseWriter, req *http.Request) {
		if req.URL.Path == "/hang" {
			<-req.Context().Done()
		}
	})
	patient := &Transport{Manager: r.manager, Route: func(*http.Request) (Target, error) { return Target{Function: hello}, nil }}
	answer := func() {
		res, err := (&http.Client{Transport: patient}).Get("http://function/")
		if err != nil {
			t.Fatal(err)
		}
		res.Body.Close()
	}
	hang := func(n int) {
		for range n {
			r.expect("GET", "/hang", nil, 504, "Gateway Timeout\n")
		}
	}
	answer()
	hang(2)
	answer()
	hang(2)
	answer()
	r.expectLoads(1)
	hang(20) // on a busy machine, some time out before they are sent
	answer()
	r.expectLoads(2)
}

func TestARequestThatHangsOnADeadNodeEndsAndItsSessionSurvives(t *testing.T) {
	t.Parallel()
	session := poolmgr.Function{Name: "session", Environment: "env", Mode: poolmgr.Stateful}
	r := newRig(t, Target{Function: session}, echo)
	r.backend.SetNodes("a", "b")
	r.expect("POST", "/", strings.NewReader("x"), 200, "x")
	for _, name := range []string{"on b", "on a"} {
		lease, err := r.manager.Acquire(t.Context(), poolmgr.Function{Name: name, Environment: "env"})
		if err != nil {
			t.Fatal(err)
		}
		lease.Release()
	}
	failed := make(chan error, 1)
	r.handler.ErrorHandler = func(_ http.ResponseWriter, _ *http.Request, err error) { failed <- err }

	r.backend.SetNodeSilent("a", true)
	r.start("GET", "/", nil)
	if err := <-failed; !errors.Is(err, poolmgr.ErrNodeSilent) {
		t.Errorf("the request ended with %v", err)
	}
	r.backend.SetNodeSilent("a", false)
	r.expect("POST", "/", strings.NewReader("x"), 200, "x")
	r.expectLoads(3)
}

func TestAContinueThatTheClientDidNotAskForIsNotPassedOn(t *testing.T) {
	r := newRig(t, Target{}, nil)
	r.backend.Serve(func(backend.Pod) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusContinue)
			w.WriteHeader(http.StatusEarlyHints)
			_, _ = io.WriteString(w, "done")
		})
	})
	var interim []int
	ctx := httptrace.WithClientTrace(context.Background(), &httptrace.ClientTrace{Got1xxResponse: func(code int, _ textproto.MIMEHeader) error {
		interim = append(interim, code)
		return nil
	}})
	req, _ := http.NewRequestWithContext(ctx, http.MethodGet, r.server.URL, nil)
	res, err := r.server.Client().Do(req)
	if err != nil {
		t.Fatal(err)
	}
	if res.Body.Close(); res.StatusCode != 200 || len(interim) != 1 || interim[0] != http.StatusEarlyHints {
		t.Errorf("the client got %v and then %d", interim, res.StatusCode)
	}
}

func TestARequestHearsWhatItsSessionDiedOf(t *testing.T) {
	oom, hungUp := backend.Cause{Kind: backend.OutOfMemory}, make(chan struct{})
	r := newRig(t, Target{Function: poolmgr.Function{Name: "s", Environment: "env", Mode: poolmgr.Stateful}}, func(w http.ResponseWriter, _ *http.Request) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		conn.Close()
		close(hungUp)
	})
	go func() {
		<-hungUp
		time.Sleep(100 * time.Millisecond) // as a kubelet takes a while to notice
		r.backend.Kill(r.backend.Pods()[0].Name, oom)
	}()
	_, err := (&http.Client{Transport: &Transport{Manager: r.manager, Route: r.handler.Route}}).Get("http://session/")
	if end, ok := errors.AsType[*poolmgr.EndError](err); !ok || end.Cause != oom {
		t.Errorf("the request ended with %v", err)
	}
	if got := Status(poolmgr.ErrQuota); got != http.StatusTooManyRequests {
		t.Errorf("a quota's status is %d", got)
	}
}
