package proxy

import (
	"bufio"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

func TestARuntimeThatHangsUpAfterEachAnswerLosesFewRequestsAndRunsNoneTwice(t *testing.T) {
	const clients, requests = 4, 100
	for _, after := range []time.Duration{0, 5 * time.Millisecond} {
		pods := listen(t)
		var ran, served atomic.Int32
		go func() {
			for c, err := pods.Accept(); err == nil; c, err = pods.Accept() {
				go func() {
					defer c.Close()
					if _, err := http.ReadRequest(bufio.NewReader(c)); err == nil {
						ran.Add(1)
						_, _ = io.WriteString(c, "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
						time.Sleep(after)
					}
				}()
			}
		}()
		r := newRig(t, Target{}, nil)
		r.podsAt(pods.Addr().String())
		client := &http.Client{Transport: &Transport{Manager: r.manager, Route: r.handler.Route}}
		var all sync.WaitGroup
		for range clients {
			all.Go(func() {
				for range requests {
					if _, err := client.Get("http://f/"); err == nil {
						served.Add(1)
					}
				}
			})
		}
		all.Wait()
		// Each client may lose one before the lesson is learned, and one each time that the trial doubles.
		if served.Load() < clients*(requests-5) || ran.Load() != served.Load() {
			t.Errorf("closing after %v: of %d requests, %d ran and %d were served", after, clients*requests, ran.Load(), served.Load())
		}
		r.expectLoads(1)
	}
}

func TestADoubtEndsWhenAConnectionAnswersTwice(t *testing.T) {
	r := newRig(t, Target{}, func(_ http.ResponseWriter, req *http.Request) {
		if req.URL.Path == "/crash" {
			panic(http.ErrAbortHandler)
		}
	})
	doubted := func() bool {
		r.handler.conns.mu.Lock()
		defer r.handler.conns.mu.Unlock()
		return len(r.handler.conns.doubts) > 0
	}
	eventually(t, "a doubt", func() bool {
		r.expect("GET", "/", nil, 200, "")
		r.expect("GET", "/crash", nil, 502, "Bad Gateway\n")
		return doubted()
	})
	eventually(t, "its end", func() bool { r.expect("GET", "/", nil, 200, ""); return !doubted() })
}
