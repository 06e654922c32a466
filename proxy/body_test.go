package proxy

import (
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

const asksFirst = "POST / HTTP/1.1\r\nHost: h\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n"

type countingReader struct {
	io.Reader
	read atomic.Int64
}

func (c *countingReader) Read(p []byte) (int, error) {
	n, err := c.Reader.Read(p)
	c.read.Add(int64(n))
	return n, err
}

func TestWhatWasReadAheadIsBoundedAndReachesAnotherPod(t *testing.T) {
	r := newRig(t, Target{Function: oneAtATime}, nil)
	r.podsAt(deadAddress(t), serve(t, echo).Listener.Addr().String())
	lease, err := r.manager.Acquire(t.Context(), oneAtATime)
	if err != nil {
		t.Fatal(err)
	}
	text := strings.Repeat("0123456789", 100_000)
	body, answer := &countingReader{Reader: strings.NewReader(text)}, make(chan string, 1)
	go func() {
		var got []byte
		if res, err := (&http.Client{Transport: &Transport{Manager: r.manager, Route: r.handler.Route}}).Post("http://f/", "", body); err == nil {
			got, _ = io.ReadAll(res.Body)
		}
		answer <- string(got)
	}()
	eventually(t, "the body to be read ahead", func() bool { return body.read.Load() > readAhead })
	if r.expectWaiters(1); body.read.Load() > readAhead+copyBufferSize {
		t.Errorf("%d bytes were read ahead", body.read.Load())
	}
	lease.Release()
	if got := receive(t, answer); got != text {
		t.Errorf("%d bytes came back, of %d", len(got), len(text))
	}
}

func TestABodyThatTheFunctionRefusesIsNotAskedFor(t *testing.T) {
	for _, target := range []Target{{}, {HTTP2: true}} {
		r := newRig(t, target, nil)
		r.podsAt(serve(t, func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "no", http.StatusForbidden) }).Listener.Addr().String())
		results := r.results()
		res, _, _ := r.raw(asksFirst)
		if res.StatusCode == 100 && receive(t, results).Total >= continuePatience {
			continue // the machine was so busy that the refusal came late
		}
		if text, _ := io.ReadAll(res.Body); res.StatusCode != 403 || string(text) != "no\n" {
			t.Errorf("%+v: the client was first told %d %q", target, res.StatusCode, text)
		}
	}
}

func TestOnlyAPodThatHasNotAnsweredInvitesABodyBySilence(t *testing.T) {
	for _, answered := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			c, source := &call{ctx: t.Context()}, &countingReader{Reader: strings.NewReader("hi")}
			c.body.open(c, io.NopCloser(source), true)
			go func() { _, _ = io.ReadAll(c.body.reader(t.Context())) }()
			time.Sleep(continuePatience - 1)
			early := source.read.Load()
			c.body.answered.Store(answered)
			time.Sleep(time.Hour)
			if early != 0 || (source.read.Load() == 0) != answered {
				t.Errorf("answered=%v: %d bytes were read early, and %d in all", answered, early, source.read.Load())
			}
		})
	}
}

func TestABodyGoesToAFunctionThatNeverAsksForIt(t *testing.T) {
	t.Parallel()
	for name, target := range map[string]Target{
		"the runtime ignores Expect": {},
		"Rewrite removes it":         {Rewrite: func(out *http.Request) { out.Header.Del("Expect") }},
	} {
		r := newRig(t, target, func(w http.ResponseWriter, _ *http.Request) {
			c, in, _ := http.NewResponseController(w).Hijack()
			defer c.Close()
			body, _ := in.Peek(2)
			_, _ = io.WriteString(c, "HTTP/1.1 200 OK\r\n\r\n"+string(body))
		})
		res, in, c := r.raw(asksFirst)
		if res.StatusCode != 100 {
			t.Fatalf("%s: status %d; want 100", name, res.StatusCode)
		}
		_, _ = io.WriteString(c, "hi")
		res, err := http.ReadResponse(in, nil)
		if err != nil {
			t.Fatal(err)
		}
		if text, _ := io.ReadAll(res.Body); string(text) != "hi" {
			t.Errorf("%s: got %d %q", name, res.StatusCode, text)
		}
	}
}

func TestAFunctionThatAnswersWellAndThenReadsGetsTheBody(t *testing.T) {
	r := newRig(t, Target{}, func(w http.ResponseWriter, _ *http.Request) {
		c, in, _ := http.NewResponseController(w).Hijack()
		defer c.Close()
		_, _ = io.WriteString(c, "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n")
		_, _ = io.CopyN(c, in, 2)
	})
	req, _ := http.NewRequest("POST", "/", strings.NewReader("hi"))
	req.Header.Set("Expect", "100-continue")
	res, err := (&Transport{Manager: r.manager, Route: r.handler.Route}).RoundTrip(req)
	if err != nil {
		t.Fatal(err)
	}
	if text, err := io.ReadAll(res.Body); string(text) != "hi" {
		t.Errorf("got %q, %v", text, err)
	}
}
