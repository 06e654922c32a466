package proxy

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

const (
	plainGet = "GET / HTTP/1.1\r\nHost: h\r\n\r\n"
	upgrade  = "GET / HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
)

// pastTimeout sends a request with the shortest timeout within which this machine gets its response
// to begin, and returns when that timeout has passed.
func pastTimeout(t *testing.T, function http.HandlerFunc, request string) (*rig, *http.Response, *bufio.Reader, net.Conn) {
	for timeout := 20 * time.Millisecond; timeout < patience; timeout *= 2 {
		r := newRig(t, Target{Timeout: timeout}, function)
		if res, in, c := r.raw(request); res.StatusCode != http.StatusGatewayTimeout {
			time.Sleep(2 * timeout)
			return r, res, in, c
		}
	}
	t.Fatal("the response never began")
	return nil, nil, nil, nil
}

// stream sends one line of the given type, and another once next is closed.
func stream(contentType string, next <-chan struct{}) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Content-Type", contentType)
		_, _ = io.WriteString(w, "one\n")
		_ = http.NewResponseController(w).Flush()
		select {
		case <-next:
			_, _ = io.WriteString(w, "two\n")
		case <-req.Context().Done():
		}
	}
}

// switchTo answers 101 and then echoes, until it says goodbye to a client that has finished.
func switchTo(protocol string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		c, in, _ := http.NewResponseController(w).Hijack()
		defer c.Close()
		_, _ = io.WriteString(c, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: "+protocol+"\r\n\r\nhi\n")
		_, _ = io.Copy(c, in)
		_, _ = io.WriteString(c, "bye\n")
	}
}

func expectLine(t *testing.T, in *bufio.Reader, want string) {
	t.Helper()
	if got, err := in.ReadString('\n'); got != want {
		t.Fatalf("read %q, %v; want %q", got, err, want)
	}
}

func TestAnEventStreamHoldsItsLeaseAndOutlivesTheTimeout(t *testing.T) {
	next := make(chan struct{})
	r, res, _, _ := pastTimeout(t, stream("text/event-stream; charset=utf-8", next), plainGet)
	in := bufio.NewReader(res.Body)
	expectLine(t, in, "one\n")
	r.expectLeases(1)
	close(next)
	expectLine(t, in, "two\n")
	r.expectLeases(0)
}

func TestANegativeTimeoutIsNone(t *testing.T) {
	newRig(t, Target{Timeout: -1}, echo).expect("POST", "/", strings.NewReader("hi"), 200, "hi")
}

func TestAResponseThatIsCutShortDoesNotLookWhole(t *testing.T) {
	t.Run("by the timeout", func(t *testing.T) {
		_, res, _, _ := pastTimeout(t, stream("text/plain", nil), plainGet)
		if got, err := io.ReadAll(res.Body); err != io.ErrUnexpectedEOF {
			t.Errorf("read %q, %v", got, err)
		}
	})
	t.Run("by the loss of the pod", func(t *testing.T) {
		r := newRig(t, Target{}, nil)
		r.podsAt(serve(t, stream("text/event-stream", nil)).Listener.Addr().String())
		res := r.start("GET", "/", nil)
		r.backend.Remove(r.backend.Pods()[0].Name)
		if got, err := io.ReadAll(res.Body); err == nil {
			t.Errorf("read %q and no error", got)
		}
	})
}

func TestAWebSocketHoldsItsLeaseAndOutlivesTheTimeout(t *testing.T) {
	r, _, in, c := pastTimeout(t, switchTo("websocket"), upgrade)
	expectLine(t, in, "hi\n")
	_, _ = io.WriteString(c, "ping\n")
	expectLine(t, in, "ping\n")
	r.expectLeases(1)
	_ = c.(interface{ CloseWrite() error }).CloseWrite()
	expectLine(t, in, "bye\n")
	r.expectLeases(0)
}

func TestALostPodEndsItsWebSocket(t *testing.T) {
	r := newRig(t, Target{}, nil)
	r.podsAt(serve(t, switchTo("websocket")).Listener.Addr().String())
	_, in, _ := r.raw(upgrade)
	r.backend.Remove(r.backend.Pods()[0].Name)
	if _, err := io.ReadAll(in); err != nil {
		t.Error(err)
	}
}

func TestOnlyAWebSocketThatWasAskedForBecomesATunnel(t *testing.T) {
	for _, c := range []struct{ request, answer string }{
		{upgrade, "h2c"},
		{strings.Replace(upgrade, "websocket", "h2c", 1), "h2c"},
		{plainGet, ""},
	} {
		r := newRig(t, Target{}, switchTo(c.answer))
		if res, _, _ := r.raw(c.request); res.StatusCode != 502 {
			t.Errorf("%q answered by %q: status %d; want 502", c.request, c.answer, res.StatusCode)
		}
		r.expectLeases(0)
	}
}

func TestAFunctionCanAnswerWhileItReads(t *testing.T) {
	r := newRig(t, Target{}, func(w http.ResponseWriter, req *http.Request) {
		rc := http.NewResponseController(w)
		_ = rc.EnableFullDuplex()
		for lines := bufio.NewScanner(req.Body); lines.Scan(); _ = rc.Flush() {
			_, _ = io.WriteString(w, lines.Text()+"\n")
		}
	})
	res, _, c := r.raw("POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 8\r\n\r\none\n")
	in := bufio.NewReader(res.Body)
	expectLine(t, in, "one\n")
	_, _ = io.WriteString(c, "two\n")
	expectLine(t, in, "two\n")
}

func TestAClientThatStallsItsBodyTimesOut(t *testing.T) {
	r := newRig(t, Target{Timeout: 50 * time.Millisecond}, echo)
	if res, _, _ := r.raw("POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 8\r\n\r\none\n"); res.StatusCode != 504 {
		t.Errorf("status %d; want 504", res.StatusCode)
	}
}

func TestATransportTimesOutThoughTheBodyIsAStalledClients(t *testing.T) {
	r := newRig(t, Target{Timeout: 50 * time.Millisecond}, echo)
	transport, failed := &Transport{Manager: r.manager, Route: r.handler.Route}, make(chan error, 1)
	front := serve(t, func(_ http.ResponseWriter, in *http.Request) {
		_, err := transport.RoundTrip(in)
		failed <- err
	})
	c, err := net.Dial("tcp", front.Listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	_, _ = io.WriteString(c, "POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 8\r\n\r\none\n")
	eventually(t, "the round trip to end", func() bool { return len(failed) > 0 })
	if err := <-failed; Status(err) != 504 {
		t.Errorf("got %v; want a timeout", err)
	}
}

func TestAFunctionThatAnswersAndHangsUpWithoutReadingIsHeard(t *testing.T) {
	r := newRig(t, Target{}, func(w http.ResponseWriter, _ *http.Request) {
		c, _, _ := http.NewResponseController(w).Hijack()
		defer c.Close()
		_, _ = io.WriteString(c, "HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\n\r\nno")
	})
	transport := &Transport{Manager: r.manager, Route: r.handler.Route}
	large := strings.Repeat("x", 4<<20)
	for range 50 { // only sometimes does a write fail before the answer is read
		req, _ := http.NewRequest("POST", "/", strings.NewReader(large))
		res, err := transport.RoundTrip(req)
		if err != nil {
			t.Fatal(err)
		}
		if text, err := io.ReadAll(res.Body); res.StatusCode != 413 || string(text) != "no" || err != nil {
			t.Fatalf("got %d, %q, %v", res.StatusCode, text, err)
		}
	}
}

func TestAPodThatHangsUpIsNoticedThoughTheClientStalls(t *testing.T) {
	r := newRig(t, Target{}, func(w http.ResponseWriter, _ *http.Request) {
		c, _, _ := http.NewResponseController(w).Hijack()
		c.Close()
	})
	if res, _, _ := r.raw("POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 8\r\n\r\none\n"); res.StatusCode != 502 {
		t.Errorf("status %d; want 502", res.StatusCode)
	}
}

func TestAWebSocketThatTheFunctionClosesEndsThoughItsClientIsSilent(t *testing.T) {
	r := newRig(t, Target{}, func(w http.ResponseWriter, _ *http.Request) {
		c, _, _ := http.NewResponseController(w).Hijack()
		defer c.Close()
		_, _ = io.WriteString(c, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nbye\n")
	})
	results := r.results()
	_, in, _ := r.raw(upgrade)
	if got := receive(t, results); got.Outcome != OutcomeOK || r.leases() != 0 {
		t.Errorf("it ended with %+v, and %d leases", got, r.leases())
	}
	expectLine(t, in, "bye\n")
}

func TestWhatAClientSendsRightAfterItsUpgradeArrives(t *testing.T) {
	_, in, _ := newRig(t, Target{}, switchTo("websocket")).raw(upgrade + "early\n")
	expectLine(t, in, "hi\n")
	expectLine(t, in, "early\n")
}

func TestASilentStreamEndsAtItsIdleTimeout(t *testing.T) {
	for request, function := range map[string]http.HandlerFunc{plainGet: stream("text/event-stream", nil), upgrade: switchTo("websocket")} {
		r := newRig(t, Target{StreamIdleTimeout: 20 * time.Millisecond}, function)
		results := r.results()
		r.send(request)
		if got := receive(t, results); got.Outcome != OutcomeStreamIdle || r.leases() != 0 {
			t.Errorf("%q ended with %+v, and %d leases", request, got, r.leases())
		}
	}
}

func TestAnIdleTimeoutFreesTheHandlerOfAClientThatStoppedReading(t *testing.T) {
	r := newRig(t, Target{StreamIdleTimeout: 100 * time.Millisecond}, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		for range 1024 {
			_, _ = w.Write(make([]byte, 1<<20))
		}
	})
	returned := make(chan bool, 1)
	r.server = serve(t, func(w http.ResponseWriter, req *http.Request) {
		defer close(returned)
		r.handler.ServeHTTP(w, req)
	})
	r.send(plainGet)
	receive(t, returned)
	r.expectLeases(0)
}

func TestDataInEitherDirectionPutsOffTheIdleTimeout(t *testing.T) {
	for name, move := range map[string]func(*call){
		"a response's body": func(c *call) { _, _ = (&exchange{call: c, body: strings.NewReader("x")}).Read(make([]byte, 1)) },
		"a request's body": func(c *call) {
			c.body.open(c, io.NopCloser(strings.NewReader("x")), false)
			c.body.pump()
		},
		"a WebSocket's client": func(c *call) {
			closed, _ := net.Pipe()
			closed.Close()
			_, _ = webSocket{&exchange{call: c, conn: &conn{Conn: closed}}}.Write(nil)
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			c, began := &call{target: Target{StreamIdleTimeout: time.Minute}}, time.Now()
			c.ctx, c.cancel = context.WithCancelCause(t.Context())
			c.watchIdleness()
			time.Sleep(time.Second)
			move(c)
			if <-c.ctx.Done(); time.Since(began) != time.Minute+time.Second {
				t.Errorf("%s: it ended after %v", name, time.Since(began))
			}
		})
	}
}

func TestTheHostsHeadersOutlastAnInterimAnswer(t *testing.T) {
	r := newRig(t, Target{}, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusEarlyHints) })
	front := serve(t, func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Host-Says", "this")
		r.handler.ServeHTTP(w, req)
	})
	res, err := front.Client().Get(front.URL)
	if err != nil {
		t.Fatal(err)
	}
	if res.Body.Close(); res.Header.Get("Host-Says") != "this" {
		t.Errorf("the client got %v", res.Header)
	}
	if res, _, _ := r.raw("GET / HTTP/1.0\r\n\r\n"); res.StatusCode != 200 {
		t.Errorf("a client of HTTP/1.0 got %d", res.StatusCode)
	}
}
