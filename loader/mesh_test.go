package loader_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"sync/atomic"
	"testing"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
	"github.com/poolmgr/poolmgr/loader"
)

// A mesh is a proxy that answers the first calls itself, as if nothing listened behind it.
type mesh struct {
	status int // of those answers
	// eager has it send a 100 before it has tried to get through. Else the 100 is what it passes on.
	eager bool
	// twice has an eager one pass on the other 100 too.
	twice bool
}

const bootCalls = 10

func (m mesh) before(address string) http.HandlerFunc {
	var calls atomic.Int32
	forward := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: address})
	forward.Transport = &http.Transport{DisableKeepAlives: true, ExpectContinueTimeout: 1 << 62}
	return func(w http.ResponseWriter, req *http.Request) {
		_ = http.NewResponseController(w).EnableFullDuplex()
		if m.eager && req.Header.Get("Expect") != "" {
			w.WriteHeader(http.StatusContinue)
			if !m.twice {
				req.Header.Del("Expect")
			}
		}
		if calls.Add(1) <= bootCalls {
			status(m.status, `{"message":"upstream connect error"}`)(w, req)
			return
		}
		forward.ServeHTTP(w, req)
	}
}

// coldStart has a Manager load a function into a pod that pod answers for, at the first attempt.
func coldStart(t *testing.T, pod http.Handler, s poolmgr.Specializer) {
	b := fake.New()
	b.Serve(func(backend.Pod) http.Handler { return pod })
	m, err := poolmgr.New(t.Context(), poolmgr.Config{
		Backend: b, Environments: []poolmgr.Environment{{Name: "env", Template: "t", MinWarm: 1, MaxWarm: 1}},
		Specializer: poolmgr.SpecializerFunc(func(ctx context.Context, pod backend.Pod, fn poolmgr.Function) error {
			pod.LoaderAddress, pod.Token = pod.Address, "token"
			return s.Specialize(ctx, pod, fn)
		}),
		OnEvent: func(event poolmgr.Event) {
			if e, ok := event.(poolmgr.Specialization); ok && e.Err != nil {
				t.Errorf("an attempt failed: %v", e.Err)
			}
		},
	})
	if err != nil {
		t.Fatal(err)
	}
	defer m.Close(t.Context())
	lease, err := m.Acquire(t.Context(), poolmgr.Function{Name: "f", Environment: "env"})
	if err != nil {
		t.Fatal(err)
	}
	lease.Release()
}

func TestALoadWaitsBehindAMeshAndCallsTheSourceOnce(t *testing.T) {
	for _, m := range []mesh{{503, true, false}, {503, true, true}, {503, false, false}, {502, true, false}, {504, true, true}} {
		t.Run(fmt.Sprintf("%+v", m), func(t *testing.T) {
			r := newRig(t, true)
			s, _ := loader.New(loader.Config{Source: func(context.Context, poolmgr.Function) (loader.Code, error) {
				r.asked.Add(1)
				return hello, nil
			}})
			// The sidecar is up before its runtime.
			deaf := newRig(t, true)
			deaf.moveRuntime(refusing)
			var calls atomic.Int32
			pod := serve(t, func(w http.ResponseWriter, req *http.Request) {
				if calls.Add(1) <= bootCalls {
					deaf.sidecar.ServeHTTP(w, req)
				} else {
					r.sidecar.ServeHTTP(w, req)
				}
			})
			coldStart(t, m.before(address(pod)), s)
			if n := r.asked.Load(); n != 1 {
				t.Errorf("the Source was called %d times, want 1", n)
			}
			r.wantCalls(helloCall)
			r.wantFiles(helloFile)
		})
	}
}

func TestOnDiskWaitsBehindAMesh(t *testing.T) {
	r := newRig(t, false)
	coldStart(t, mesh{status: 503}.before(address(r.runtime)), loader.OnDisk{})
	r.wantCalls(helloCall)
}

func TestASidecarWithNoMeshGetsOneCall(t *testing.T) {
	r := newRig(t, true)
	var calls atomic.Int32
	r.pod.LoaderAddress = address(serve(t, func(w http.ResponseWriter, req *http.Request) {
		calls.Add(1)
		r.sidecar.ServeHTTP(w, req)
	}))
	if r.mustLoad(hello); calls.Load() != 1 {
		t.Errorf("it got %d", calls.Load())
	}
}

func TestAStrangerThatAsksForTheBodyGetsNothing(t *testing.T) {
	for _, code := range []int{200, 204, 422} {
		r := newRig(t, true)
		r.pod.LoaderAddress = address(serve(t, func(w http.ResponseWriter, req *http.Request) {
			if body, _ := io.ReadAll(req.Body); len(body) > 0 {
				t.Errorf("it got %q", body)
			}
			w.WriteHeader(code)
		}))
		wantError(t, r.load(hello), poolmgr.ErrBadPod, "is it poolmgr-loader?")
	}
}

func TestAMeshThatLosesTheSidecarInMidLoadMeansABadPod(t *testing.T) {
	r := newRig(t, true)
	r.pod.LoaderAddress = address(serve(t, func(w http.ResponseWriter, req *http.Request) {
		w.WriteHeader(http.StatusContinue)
		if body, _ := io.ReadAll(req.Body); len(body) > 0 {
			w.WriteHeader(http.StatusServiceUnavailable)
		} else {
			status(422, `{"kind":"bad-pod","message":"the manager sent no function"}`)(w, req)
		}
	}))
	wantError(t, r.load(hello), poolmgr.ErrBadPod, "a proxy before the sidecar answered 503")
}
