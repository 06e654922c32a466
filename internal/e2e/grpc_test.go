//go:build unix

package e2e_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/internal/e2e"
	"github.com/poolmgr/poolmgr/proxy"
)

func TestGRPCGoesThroughTheProxyToAPod(t *testing.T) {
	client := e2e.Need(t, "POOLMGR_E2E_GRPC")
	bothWays(t, func(t *testing.T, ns *e2e.Namespace, services bool) {
		template := tiny()
		template.Pod.Spec.Containers[0].Image = e2e.GRPCImage
		h := newHost(t, poolmgr.Config{Backend: newBackend(t, ns, services), Environments: pool(template, 1)})
		var ended atomic.Int32
		front := httptest.NewUnstartedServer(&proxy.Handler{
			Manager: h.Manager,
			Route: func(*http.Request) (proxy.Target, error) {
				return proxy.Target{Function: function("f"), Timeout: e2e.Patience}, nil
			},
			OnResult: func(_ context.Context, r proxy.Result) {
				t.Logf("%s from pod %q: %v", r.Outcome, r.Pod, r.Err)
				ended.Add(1)
			},
		})
		front.Config.Protocols = new(http.Protocols)
		front.Config.Protocols.SetUnencryptedHTTP2(true)
		front.Start()
		defer front.Close()

		saw, err := exec.CommandContext(patient(t), client, front.Listener.Addr().String()).CombinedOutput()
		if diff := cmp.Diff(`/v2/specialize other: Unimplemented "", deadline []
/test.Echo/Call hi: OK "f: hi", deadline [true]
/test.Echo/Call fail: FailedPrecondition "", deadline [true]
stream: "f: one"
stream: "f: two"
stream: Canceled
`, string(saw)); diff != "" || err != nil {
			t.Fatalf("the client ended with %v (-want +got):\n%s", err, diff)
		}
		e2e.Wait(t, "each call and its lease to end", func() bool { return ended.Load() == 4 && h.Stats().Environments[0].Leases == 0 })
		if loads := events[poolmgr.Specialization](h); len(loads) > 1 {
			t.Errorf("the calls spent more than one pod: %+v", loads)
		}
	})
}
