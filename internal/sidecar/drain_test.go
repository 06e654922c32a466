package sidecar

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// pipes is a listener in memory, so that a real server and its deadlines run on synctest's clock.
type pipes chan net.Conn

func (p pipes) Accept() (net.Conn, error) {
	if conn, ok := <-p; ok {
		return conn, nil
	}
	return nil, net.ErrClosed
}
func (p pipes) Close() error   { close(p); return nil }
func (p pipes) Addr() net.Addr { return nil }

func servePipes(t *testing.T, h *Handler) pipes {
	p, server := make(pipes), &http.Server{Handler: h}
	go func() { _ = server.Serve(p) }()
	t.Cleanup(func() { _ = server.Close() })
	return p
}

// ask returns once the head of the answer has come.
func (p pipes) ask(t *testing.T, route, token string, want int) net.Conn {
	near, far := net.Pipe()
	p <- far
	fmt.Fprintf(near, "%s HTTP/1.1\r\nHost: pod\r\nAuthorization: Bearer %s\r\n\r\n", route, token)
	if resp, err := http.ReadResponse(bufio.NewReader(near), nil); err != nil || resp.StatusCode != want {
		t.Errorf("%s: got %v, %v, want %d", route, resp, err, want)
	}
	return near
}

func TestTheHookOfALoadedPodWaitsForTheHolds(t *testing.T) {
	const ms, s = time.Millisecond, time.Second
	type hold struct{ from, to time.Duration }
	for name, c := range map[string]struct {
		holds      []hold
		hook, want time.Duration
	}{
		"none":                {want: 2 * s},
		"a short one":         {holds: []hold{{100 * ms, s}}, want: 2 * s},
		"a late and long one": {holds: []hold{{1900 * ms, time.Hour}}, want: time.Hour + 600*ms},
		"one from before":     {holds: []hold{{0, 20 * s}}, hook: 10 * s, want: 20*s + 600*ms},
		"one that is over":    {holds: []hold{{0, s}}, hook: 10 * s, want: 12 * s},
		"two that overlap":    {holds: []hold{{0, 30 * s}, {s, 9 * s}}, want: 30*s + 600*ms},
		"one after another":   {holds: []hold{{0, 100 * ms}, {s, 9 * s}}, want: 9*s + 600*ms},
		"one made again":      {holds: []hold{{0, 3 * s}, {3500 * ms, 9 * s}}, want: 9*s + 600*ms},
		"one made too late":   {holds: []hold{{0, 3 * s}, {4 * s, 9 * s}}, want: 3*s + 600*ms},
	} {
		t.Run(name, func(t *testing.T) {
			h, _ := newHandler(t)
			wantLoad(t, call(h, "POST", "/v1/load", "Bearer token", valid), 204, "")
			synctest.Test(t, func(t *testing.T) {
				p, start := servePipes(t, h), time.Now()
				for _, hold := range c.holds {
					time.AfterFunc(hold.from, func() {
						defer p.ask(t, "POST /v1/hold", "token", 200).Close()
						time.Sleep(hold.to - hold.from)
					})
				}
				time.Sleep(c.hook)
				answered := make(chan time.Duration)
				for range 2 {
					go func() {
						p.ask(t, "GET /v1/drain", "token", 200).Close()
						answered <- time.Since(start)
					}()
				}
				for range 2 {
					if got := <-answered; got != c.want {
						t.Errorf("a hook was answered at %v, want %v", got, c.want)
					}
				}
				time.Sleep(time.Minute) // The last holds end.
			})
		})
	}
}

func TestAStrangerCanNeitherHoldNorStopAPod(t *testing.T) {
	h, _ := newHandler(t)
	synctest.Test(t, func(t *testing.T) {
		p := servePipes(t, h)
		p.ask(t, "GET /v1/drain", "other", 401).Close()
		p.ask(t, "POST /v1/hold", "other", 401).Close()
	})
	wantLoad(t, call(h, "POST", "/v1/load", "Bearer token", valid), 204, "")
}

func wantLoad(t *testing.T, w *httptest.ResponseRecorder, status int, text string) {
	t.Helper()
	if w.Code != status || !strings.Contains(w.Body.String(), text) {
		t.Errorf("the load got %d %s, want %d %s", w.Code, w.Body, status, text)
	}
}

func TestAPodThatNeverLoadedStopsAtOnceAndNeverLoads(t *testing.T) {
	const stopping = `"kind":"bad-pod","message":"the pod is stopping"`
	hook := func(t *testing.T, h *Handler) {
		synctest.Test(t, func(t *testing.T) {
			p, start := servePipes(t, h), time.Now()
			for range 2 {
				p.ask(t, "GET /v1/drain", "token", 200).Close()
			}
			if took := time.Since(start); took != 0 {
				t.Errorf("the hooks took %v", took)
			}
		})
	}
	t.Run("before the load", func(t *testing.T) {
		h, _ := newHandler(t)
		hook(t, h)
		wantLoad(t, call(h, "POST", "/v1/load", "Bearer token", valid), 409, stopping)
	})
	t.Run("after a load that failed", func(t *testing.T) {
		h, _ := newHandler(t)
		wantLoad(t, call(h, "POST", "/v1/load", "Bearer token", strings.TrimSuffix(valid, "2")), 422, "")
		hook(t, h)
	})
	for _, verdict := range []int{200, 500} {
		t.Run(fmt.Sprint("while the runtime works on its ", verdict), func(t *testing.T) {
			h, _ := newHandler(t)
			runtime := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				_, _ = io.Copy(io.Discard, r.Body)
				hook(t, h)
				w.WriteHeader(verdict)
			}))
			defer runtime.Close()
			h.Runtime = runtime.Listener.Addr().String()
			wantLoad(t, call(h, "POST", "/v1/load", "Bearer token", valid), 422, stopping)
		})
	}
}
