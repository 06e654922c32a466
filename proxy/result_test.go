package proxy

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

func TestEachRequestHasOneResult(t *testing.T) {
	r := newRig(t, Target{}, func(w http.ResponseWriter, req *http.Request) {
		_, _ = io.Copy(io.Discard, req.Body)
		switch req.URL.Path {
		case "/404":
			http.NotFound(w, req)
		case "/500":
			w.WriteHeader(500)
		case "/cut":
			_ = http.NewResponseController(w).Flush()
			fallthrough
		case "/crash":
			panic(http.ErrAbortHandler)
		}
	})
	results := r.results()
	r.handler.Route = func(req *http.Request) (Target, error) {
		return Target{Function: hello}, map[string]error{"/unknown": ErrNotFound, "/quota": poolmgr.ErrQuota, "/bug": io.EOF}[req.URL.Path]
	}
	transport := &Transport{Manager: r.manager, Route: r.handler.Route, OnResult: r.handler.OnResult}
	for _, c := range []struct {
		path    string
		outcome Outcome
		status  int
		hasPod  bool
	}{
		{"/", OutcomeOK, 200, true}, {"/404", OutcomeOK, 404, true}, {"/500", OutcomeFunctionError, 500, true},
		{"/cut", OutcomeBroken, 200, true}, {"/crash", OutcomeBroken, 0, true}, {"/body", OutcomeBadRequest, 0, true},
		{"/unknown", OutcomeNotFound, 0, false}, {"/specialize", OutcomeNotFound, 0, false},
		{"/quota", OutcomeQuota, 0, false}, {"/bug", OutcomeHostError, 0, false},
	} {
		req := httptest.NewRequest("POST", c.path, nil)
		if c.path == "/body" {
			req = httptest.NewRequest("POST", c.path, iotest.ErrReader(io.ErrUnexpectedEOF))
		}
		r.handler.ServeHTTP(httptest.NewRecorder(), req)
		if res, err := transport.RoundTrip(req); err == nil {
			_, _ = io.Copy(io.Discard, res.Body)
			res.Body.Close()
		}
		for range 2 {
			got := receive(t, results)
			answered := c.outcome == OutcomeOK || c.outcome == OutcomeFunctionError
			if got.Outcome != c.outcome || got.Status != c.status || (got.Pod != "") != c.hasPod || (got.Err == nil) != answered || got.Function.Name != "hello" {
				t.Errorf("%s: got %+v; want %+v", c.path, got, c)
			}
		}
	}
	if len(results) > 0 {
		t.Errorf("one result too many: %+v", <-results)
	}
}

func TestABodyThatBreaksAfterTheResponseBeganIsNotBlamedOnThePod(t *testing.T) {
	r := newRig(t, Target{}, func(w http.ResponseWriter, req *http.Request) {
		rc := http.NewResponseController(w)
		_ = rc.EnableFullDuplex()
		_ = rc.Flush()
		_, _ = io.Copy(io.Discard, req.Body)
	})
	results := r.results()
	_, _, c := r.raw("POST / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n")
	_, _ = io.WriteString(c, "nonsense\r\n")
	if got := receive(t, results); got.Outcome != OutcomeBadRequest || got.Status != 200 {
		t.Errorf("it ended with %+v", got)
	}
}

func TestAResultTellsTheWaitFromTheTotal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, err := poolmgr.New(t.Context(), poolmgr.Config{
			Backend: fake.New(), Environments: []poolmgr.Environment{{Name: "env"}},
			Specializer: poolmgr.SpecializerFunc(func(context.Context, backend.Pod, poolmgr.Function) error {
				time.Sleep(2 * time.Second)
				return errors.New("syntax error")
			}),
		})
		if err != nil {
			t.Fatal(err)
		}
		defer m.Close(t.Context())
		var got Result
		(&Handler{
			Manager:  m,
			Route:    func(*http.Request) (Target, error) { time.Sleep(time.Second); return Target{Function: hello}, nil },
			OnResult: func(_ context.Context, r Result) { got = r },
		}).ServeHTTP(httptest.NewRecorder(), httptest.NewRequest("GET", "/", nil))
		if got.Outcome != OutcomeLoadFailed || got.Wait < 2*time.Second || got.Total != got.Wait+time.Second {
			t.Errorf("got %+v", got)
		}
	})
}
