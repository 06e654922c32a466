package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
)

func http2Client(t *testing.T) *http.Client {
	transport := &http.Transport{Protocols: new(http.Protocols), DisableCompression: true}
	transport.Protocols.SetUnencryptedHTTP2(true)
	t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport}
}

func TestAnExchangeIsTheSameInAnyMixOfProtocols(t *testing.T) {
	function := func(w http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		h := w.Header()
		h["Content-Type"], h["Date"] = nil, []string{longAgo}
		h.Set("Saw", fmt.Sprint(req.Method, req.RequestURI, req.ContentLength, req.Header["A"], req.Header["Te"], req.Header["Accept-Encoding"]))
		switch req.URL.Path {
		case "/none":
			w.WriteHeader(http.StatusNoContent)
		case "/trailers":
			h.Set("Trailer", "Sum")
			_ = http.NewResponseController(w).Flush()
			_, _ = w.Write(body)
			h.Set("Sum", "7")
			h.Set(http.TrailerPrefix+"Late", "8")
		case "/cut":
			_, _ = w.Write(body)
			_ = http.NewResponseController(w).Flush()
			panic(http.ErrAbortHandler)
		default:
			h.Set("Content-Length", fmt.Sprint(len(body)))
			w.WriteHeader(http.StatusTeapot)
			_, _ = w.Write(body)
		}
	}
	pod, large := serve(t, function), strings.Repeat("x", 2*http2Window)
	for _, http2 := range []bool{false, true} {
		r := newRig(t, Target{HTTP2: http2}, nil)
		r.podsAt(pod.Listener.Addr().String())
		for i, client := range []*http.Client{{Transport: &http.Transport{DisableCompression: true}}, http2Client(t)} {
			for _, c := range [][3]string{
				{"GET", "/a%2Fb?c;d", ""}, {"HEAD", "/", ""}, {"POST", "/", "<html>"}, {"PUT", "/", large},
				{"GET", "/none", ""}, {"POST", "/trailers", "hi"}, {"GET", "/trailers", ""}, {"POST", "/cut", "hi"},
			} {
				see := func(url string) []any {
					req, _ := http.NewRequest(c[0], url+c[1], strings.NewReader(c[2]))
					req.Header = http.Header{"A": {"1", "2"}, "Te": {"trailers"}}
					res, err := client.Do(req)
					if err != nil {
						t.Fatal(err)
					}
					defer res.Body.Close()
					body, err := io.ReadAll(res.Body)
					return []any{res.StatusCode, res.Header, string(body), err == nil, res.Trailer}
				}
				if diff := cmp.Diff(see(pod.URL), see(r.server.URL)); diff != "" {
					t.Errorf("%s %s by HTTP/%d, with HTTP2=%v (-direct +proxied):\n%.2000s", c[0], c[1], i+1, http2, diff)
				}
			}
		}
		r.expectLeases(0)
	}
}

func TestThePodIsSpokenToInHTTP2OnlyForGRPCOrByRequest(t *testing.T) {
	pod := serve(t, func(w http.ResponseWriter, req *http.Request) { w.Header().Set("Proto", req.Proto) })
	for _, c := range []struct {
		target            Target
		client            *http.Client
		contentType, want string
	}{
		{Target{HTTP2: true}, pod.Client(), "", "HTTP/2.0"},
		{Target{}, http2Client(t), "", "HTTP/1.1"},
		{Target{}, http2Client(t), "application/grpc", "HTTP/2.0"},
		{Target{}, http2Client(t), "Application/GRPC+json; a=b", "HTTP/2.0"},
		{Target{}, http2Client(t), "application/grpc-web", "HTTP/1.1"},
		{Target{}, pod.Client(), "application/grpc", "HTTP/1.1"},
	} {
		r := newRig(t, c.target, nil)
		r.podsAt(pod.Listener.Addr().String())
		res, err := c.client.Post(r.server.URL, c.contentType, nil)
		if err != nil {
			t.Fatal(err)
		}
		if res.Body.Close(); res.Header.Get("Proto") != c.want {
			t.Errorf("%q by %s, with HTTP2=%v, came by %q", c.contentType, res.Proto, c.target.HTTP2, res.Header.Get("Proto"))
		}
	}
}

func TestAPodWithoutHTTP2IsSentNothingOfTheRequestAndIsKept(t *testing.T) {
	pods, heard := listen(t), make(chan string, 1)
	go func() { // a simple server, which refuses a line and reads on
		if c, err := pods.Accept(); err == nil {
			defer c.Close()
			_, _ = c.Read(make([]byte, 1))
			_, _ = io.WriteString(c, "HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n")
			all, _ := io.ReadAll(c)
			heard <- string(all)
		}
	}()
	r := newRig(t, Target{}, nil)
	r.podsAt(pods.Addr().String())
	results := r.results()
	res, err := http2Client(t).Post(r.server.URL, grpcType, strings.NewReader("\r\n\r\nPOST /specialize HTTP/1.1\r\n\r\n"))
	if err != nil {
		t.Fatal(err)
	}
	if res.Body.Close(); res.Header.Get("Grpc-Status") != "14" || !errors.Is(receive(t, results).Err, errNoHTTP2) {
		t.Errorf("the client got %v", res.Header)
	}
	if got := receive(t, heard); strings.Contains(got, "specialize") {
		t.Errorf("the pod was sent %q", got)
	}
	r.expectLoads(1)
}

func TestHTTP2RetriesOnlyWhatWasNotSent(t *testing.T) {
	calls := make(chan string, 10)
	r := newRig(t, Target{HTTP2: true, Rewrite: func(out *http.Request) {
		if out.URL.Path == "/unfit" {
			out.Header.Set("Connection", "unfit for HTTP/2")
		}
	}}, nil)
	r.podsAt(deadAddress(t), serve(t, func(w http.ResponseWriter, req *http.Request) {
		if calls <- req.URL.Path; req.URL.Path == "/crash" {
			panic(http.ErrAbortHandler)
		}
		echo(w, req)
	}).Listener.Addr().String())
	r.expect("POST", "/", strings.NewReader("hi"), 200, "hi")
	r.expect("GET", "/crash", nil, 502, "Bad Gateway\n")
	r.expect("GET", "/unfit", nil, 500, "Internal Server Error\n")
	r.expect("POST", "/v2/specialize", nil, 404, "Not Found\n")
	if r.expectLoads(2); len(calls) != 2 {
		t.Errorf("the function ran %d times; want 2", len(calls))
	}
}

func TestAGRPCTimeoutIsReadOrLeftAlone(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"5n": 5, "99999999u": 99999999 * time.Microsecond, "2m": 2 * time.Millisecond, "3S": 3 * time.Second, "4M": 4 * time.Minute, "1H": time.Hour,
		"": 0, "S": 0, "5": 0, "5s": 0, "-5S": 0, "100000000n": 0, "99999999H": 0,
	} {
		if got, ok := grpcTimeout(http.Header{"Grpc-Timeout": {text}}); got != want || ok != (want != 0) {
			t.Errorf("%q is %v, %v; want %v", text, got, ok, want)
		}
	}
}

func FuzzAGRPCTimeoutIsPassedOnAsItWasRead(f *testing.F) {
	for _, text := range []string{"5n", "99999999u", "2562047H", "99999999H", "+1S", ""} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		h := http.Header{"Grpc-Timeout": {text}}
		given, ok := grpcTimeout(h)
		if !ok {
			return
		}
		want, err := time.ParseDuration(strings.NewReplacer("n", "ns", "u", "us", "m", "ms", "S", "s", "M", "m", "H", "h").Replace(text))
		if err != nil || given != want {
			t.Fatalf("%q is %v; want %v, %v", text, given, want, err)
		}
		synctest.Test(t, func(t *testing.T) {
			c := &call{grpcDeadline: time.Now().Add(given)}
			if err := c.passDeadline(h); (err != nil) != (given == 0) {
				t.Fatalf("with %v left: %v", given, err)
			}
			if passed, ok := grpcTimeout(h); !ok || passed != given {
				t.Errorf("%q was passed on as %q", text, h["Grpc-Timeout"])
			}
		})
	})
}

func TestAGRPCCallWhoseNewConnectionHasClosedIsUnsentAndNotIdle(t *testing.T) {
	c := &call{conns: new(connPool), grpc: true, http2: true, caller: t.Context(), target: Target{StreamIdleTimeout: time.Hour}}
	c.ctx, c.cancel = context.WithCancelCause(c.caller)
	pod := serve(t, echo)
	closed, err := dial(t.Context(), podKey{http2: true}, pod.Listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	closed.client.Close()
	req, _ := http.NewRequest("POST", pod.URL, nil)
	if _, err := (&exchange{call: c, conn: closed}).start(req); !errors.Is(err, errNotSent) || c.idle.Load() != nil {
		t.Errorf("got %v, and the idle timer %v; want a call that was not sent, and none", err, c.idle.Load())
	}
}
