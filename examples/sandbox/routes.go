package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/proxy"
)

// patience bounds the wait to open, list or end sessions.
const patience = 30 * time.Second

// A service has no table of sessions. A session is the function of its tenant that is named by its
// id, so another tenant who has the id names another function, which has no pod.
type service struct {
	opts    options
	manager poolmgr.Manager
	tenants *tenants // nil without -keys
	running context.Context
}

func (s *service) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /sessions", s.open)
	mux.HandleFunc("GET /sessions", s.list)
	mux.Handle("POST /sessions/{id}", &proxy.Handler{
		Manager:      s.manager,
		ErrorHandler: writeError,
		Route: func(r *http.Request) (proxy.Target, error) {
			return proxy.Target{Function: s.session(r), Timeout: s.opts.runTimeout}, nil
		},
	})
	mux.HandleFunc("GET /sessions/{id}/output", s.output)
	mux.HandleFunc("DELETE /sessions/{id}", func(w http.ResponseWriter, r *http.Request) {
		if err := s.end(r.Context(), s.session(r)); err != nil && !errors.Is(err, poolmgr.ErrInvalid) { // no session has an invalid id
			writeError(w, r, err)
			return
		}
		w.WriteHeader(http.StatusNoContent)
	})
	if s.tenants == nil {
		return mux
	}
	return s.authenticate(mux)
}

type tenantKey struct{}

// authenticate replaces a request's key with its tenant, so that no session is sent the key.
func (s *service) authenticate(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		scheme, key, _ := strings.Cut(r.Header.Get("Authorization"), " ")
		tenant, ok := s.tenants.owner(key)
		if !ok || !strings.EqualFold(scheme, "Bearer") {
			w.Header().Set("WWW-Authenticate", "Bearer")
			http.Error(w, "send a valid key, as in Authorization: Bearer KEY", http.StatusUnauthorized)
			return
		}
		r = r.Clone(context.WithValue(r.Context(), tenantKey{}, tenant))
		r.Header.Del("Authorization")
		next.ServeHTTP(w, r)
	})
}

func tenantOf(r *http.Request) string {
	tenant, _ := r.Context().Value(tenantKey{}).(string)
	return tenant
}

// session is the function of an open session. It has no Concurrency, because a pod with a limit
// is not adopted after a crash. ExistingOnly makes a lost pod an error rather than a blank one.
func (s *service) session(r *http.Request) poolmgr.Function {
	return poolmgr.Function{
		Tenant: tenantOf(r), Name: r.PathValue("id"), Environment: "python",
		Mode: poolmgr.Stateful, IdleTimeout: s.opts.idleTimeout, MaxLife: s.opts.maxLife, ExistingOnly: true,
	}
}

func (s *service) open(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), patience)
	defer cancel()
	fn := s.session(r)
	fn.Name, fn.ExistingOnly = rand.Text(), false
	err := s.manager.Load(ctx, fn)
	if err == nil {
		fmt.Fprintln(w, fn.Name)
		return
	}
	if ctx.Err() != nil { // the load goes on, but nobody will learn this id
		_ = s.end(ctx, fn) // which goes on too
	}
	writeError(w, r, err)
}

func (s *service) end(ctx context.Context, fn poolmgr.Function) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	return s.manager.EvictAndWait(ctx, poolmgr.Selector{Tenant: fn.Tenant, Name: fn.Name})
}

func (s *service) list(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), patience)
	defer cancel()
	sessions, err := s.manager.List(ctx, poolmgr.Selector{Tenant: tenantOf(r)})
	if err != nil {
		writeError(w, r, err)
		return
	}
	for _, session := range sessions {
		if slices.ContainsFunc(session.Pods, func(p poolmgr.ListedPod) bool { return p.State != backend.StateDraining }) {
			fmt.Fprintln(w, session.Name)
		}
	}
}

func (s *service) output(w http.ResponseWriter, r *http.Request) {
	lines, badLines := strconv.Atoi(cmp.Or(r.FormValue("lines"), "0"))
	follow, badFollow := strconv.ParseBool(cmp.Or(r.FormValue("follow"), "false"))
	if badLines != nil || badFollow != nil || lines < 0 {
		http.Error(w, "lines must be a count, and follow true or false", http.StatusBadRequest)
		return
	}
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	if follow {
		defer context.AfterFunc(s.running, cancel)() // or it would hold up a restart
	}
	output, err := s.manager.ReadOutput(ctx, s.session(r), poolmgr.OutputOptions{Lines: lines, Follow: follow})
	if err != nil {
		writeError(w, r, err)
		return
	}
	defer output.Close()
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	if _, err := io.Copy(flushing{w}, output); err != nil {
		panic(http.ErrAbortHandler) // a clean end would say that this is all
	}
}

type flushing struct{ w http.ResponseWriter }

func (f flushing) Write(p []byte) (int, error) {
	n, err := f.w.Write(p)
	return n, cmp.Or(err, http.NewResponseController(f.w).Flush())
}

func writeError(w http.ResponseWriter, r *http.Request, err error) {
	slog.Info("request failed", "tenant", tenantOf(r), "err", err)
	switch {
	case errors.Is(err, poolmgr.ErrQuota):
		w.Header().Set("Retry-After", "1")
		http.Error(w, "you are at your quota of sessions, or of requests that wait for one", http.StatusTooManyRequests)
	case errors.Is(err, poolmgr.ErrNodeSilent): // the session is kept, since its node may come back
		proxy.WriteError(w, r, err)
	case errors.Is(err, poolmgr.ErrNoPod), errors.Is(err, poolmgr.ErrPodLost):
		writeGone(w, err)
	default:
		proxy.WriteError(w, r, err)
	}
}
