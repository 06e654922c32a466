package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"strings"
	"time"
)

// steadyCalls are the functions that each router is called for without a break, and how long each
// takes. The slow ones are nearly always in flight when a fault comes.
var steadyCalls = map[string]time.Duration{
	"quick-1": 0, "quick-2": 0, "brisk": 100 * time.Millisecond, "slow": 2 * time.Second,
	"a." + cappedName: 100 * time.Millisecond, "a." + sessionName: 0, "b." + sessionName: 0,
}

const (
	steadyPause = 50 * time.Millisecond
	// freshPause is the time between a router's calls to functions that nobody has called before.
	// They keep cold starts, refills and reaping going. Every other one is a tenant's, whose quota they fill.
	freshPause = 6 * time.Second
)

var client = &http.Client{Timeout: time.Minute, Transport: &http.Transport{MaxIdleConnsPerHost: 16}}

// load calls a router until it is taken out of service. It has at most one request in flight for
// each function, which the ledger relies on.
func (s *soak) load(r *router) {
	for function, takes := range steadyCalls {
		s.clients.Go(func() {
			for ; r.inService.Err() == nil; pause(r.inService, steadyPause) {
				s.call(r, function, takes)
			}
		})
	}
	s.clients.Go(func() {
		for n := 1; r.inService.Err() == nil; n++ {
			s.call(r, fmt.Sprint([]string{"", "c."}[n%2], "fresh-", r.name, "-", n), 0)
			pause(r.inService, freshPause)
		}
	})
}

func (s *soak) call(r *router, function string, takes time.Duration) {
	record := request{router: r.name, function: function, start: time.Now()}
	// A POST with a body, because net/http would hide a failed GET by sending it again.
	res, err := client.Post(fmt.Sprint(r.url, "/", function, "?report&sleep=", takes), "text/plain", strings.NewReader("x"))
	if err == nil {
		var body []byte
		if body, err = io.ReadAll(res.Body); err == nil {
			record.status, record.answer = res.StatusCode, string(body)
			_ = json.Unmarshal(body, &record.report) // or it names no function
		}
		res.Body.Close()
	}
	if err != nil {
		record.answer = err.Error()
	}
	record.end = time.Now()
	s.ledger.addRequest(record)
}

// settle waits until each router has served the wanted steady functions anew.
func (s *soak) settle(ctx context.Context, wanted func(function string) bool) error {
	since := time.Now()
	defer func() { log.Printf("settling took %v", time.Since(since).Round(100*time.Millisecond)) }()
	return await(ctx, "every function to be served", func() error {
		for _, r := range s.serving {
			for function := range steadyCalls {
				if wanted(function) && !s.ledger.servedSince(r.name, function, since) {
					return fmt.Errorf("%s has not served %s", r.name, function)
				}
			}
		}
		return nil
	})
}
