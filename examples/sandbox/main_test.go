//go:build linux || darwin

package main

import (
	"bufio"
	"io"
	"net/http"
	"path"
	"strings"
	"testing"
)

func TestASessionKeepsItsStateAcrossARestartUntilItIsEndedOrLost(t *testing.T) {
	c := client{rig: newRig(t)}
	first, second := c.open(), c.open()
	c.want("POST", first, "x = 41", "")
	if got := c.send("POST", second, "x", http.StatusUnprocessableEntity); !strings.Contains(got, "NameError") {
		t.Errorf("another session's variable: got %q, want a NameError", got)
	}

	c.restart()
	c.want("POST", first, "print(x + 1)", "42")
	c.send("DELETE", first, "", http.StatusNoContent)
	c.want("GET", "/sessions", "", path.Base(second))
	c.wantGone(first, "print(x)", "ended")
	c.send("DELETE", first, "", http.StatusNoContent)
	c.send("DELETE", "/sessions/%00", "", http.StatusNoContent)

	if got := c.wantGone(second, "import os; print('good', 'bye'); os._exit(3)", "exited"); !strings.Contains(got, "code 3") {
		t.Errorf("the run that exited: got %q, want its code", got)
	}
	c.await("its last lines", func() bool { return strings.HasSuffix(c.wantGone(second, "pass", "exited"), "good bye") })
}

func TestASessionThatExpiredSaysWhy(t *testing.T) {
	for word, flag := range map[string]string{"idle": "-idle-timeout=1s", "end-of-life": "-max-life=1s"} {
		t.Run(word, func(t *testing.T) {
			c := client{rig: newRig(t, flag)}
			session := c.open()
			c.await("the session to go", func() bool { return c.send("GET", "/sessions", "", http.StatusOK) == "" })
			c.wantGone(session, "pass", word)
		})
	}
}

func TestOutputCanBeReadAndFollowedUntilTheServiceStopsOrTheSessionEnds(t *testing.T) {
	c := client{rig: newRig(t)}
	session := c.open()
	c.want("POST", session, "print('one'); print('two')", "one\ntwo")
	c.want("GET", session+"/output?lines=2", "", "one\ntwo")
	for _, query := range []string{"lines=-1", "lines=all", "follow=maybe"} {
		c.send("GET", session+"/output?"+query, "", http.StatusBadRequest)
	}
	follow := func() io.Reader {
		res := c.begin("GET", session+"/output?follow=true&lines=1", "")
		t.Cleanup(func() { res.Body.Close() })
		c.want("POST", session, "print('two')", "two")
		lines := bufio.NewReader(res.Body)
		for range 2 {
			if line, err := lines.ReadString('\n'); line != "two\n" {
				t.Fatalf("following: got %q and %v", line, err)
			}
		}
		return lines
	}

	rest := follow()
	c.restart()
	if _, err := io.ReadAll(rest); err != io.ErrUnexpectedEOF {
		t.Errorf("at a restart: got %v, want the answer cut short", err)
	}
	rest = follow()
	c.send("DELETE", session, "", http.StatusNoContent)
	if _, err := io.ReadAll(rest); err != nil {
		t.Errorf("at the session's end: %v", err)
	}
	c.send("GET", session+"/output", "", http.StatusGone)
}

func TestATenantCannotReachListOrEndTheSessionOfAnother(t *testing.T) {
	acme, bolt := newTenantRig(t, 1)
	session, own := acme.open(), bolt.open()
	acme.want("POST", session, "x = 42", "")
	check := func() {
		bolt.wantGone(session, "x = 0", "unknown")
		bolt.send("GET", session+"/output", "", http.StatusGone)
		bolt.send("DELETE", session, "", http.StatusNoContent)
		bolt.want("GET", "/sessions", "", path.Base(own))
		for _, stranger := range []client{{acme.rig, ""}, {acme.rig, "acme"}} {
			stranger.send("POST", "/sessions", "", http.StatusUnauthorized)
			stranger.send("DELETE", session, "", http.StatusUnauthorized)
		}
		acme.want("POST", session, "print(x)", "42")
	}
	check()
	acme.restart()
	check()
	acme.wantGone(session, "import os; os._exit(1)", "exited")
	bolt.wantGone(session, "pass", "unknown")
}

func TestASessionIsNotSentTheKey(t *testing.T) {
	acme, _ := newTenantRig(t, 1)
	got := acme.send("POST", acme.open(), "import sys; print(sys._getframe(1).f_locals['request'].headers)", http.StatusOK)
	if !strings.Contains(got, "User-Agent") || strings.Contains(got, acme.key) {
		t.Errorf("the session got these headers:\n%s", got)
	}
}

func TestQuotasAndKeysChangeWithoutARestart(t *testing.T) {
	acme, bolt := newTenantRig(t, 1)
	first := acme.open()
	acme.send("POST", "/sessions", "", http.StatusTooManyRequests)
	bolt.open()
	acme.send("DELETE", first, "", http.StatusNoContent)
	acme.open()

	writeKeys(t, acme.opts.keys, map[string]int{"acme": 2})
	acme.await("the new quota", func() bool { res, _ := acme.try("POST", "/sessions", ""); return res.StatusCode == http.StatusOK })
	acme.send("POST", "/sessions", "", http.StatusTooManyRequests)
	bolt.send("GET", "/sessions", "", http.StatusUnauthorized)
}
