//go:build unix

package e2e_test

import (
	"errors"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/internal/e2e"
)

func TestSlowATenantsPodStillHasEveryKeyOfFormatTwoAndIsAdoptedForItAlone(t *testing.T) {
	fn := poolmgr.Function{
		Tenant: "acme/eu", Name: "notebook", Version: "v1", Environment: "tiny", Mode: poolmgr.Stateful, IdleTimeout: time.Hour,
		Labels: "egress=none,example.com/plan=free", MaxLife: 40 * 365 * 24 * time.Hour, // so that the recorded pod stays alive
	}
	ns := parallel(t)
	h := newHost(t, recordedConfig(t, ns, true))
	_, err := h.try(fn)
	must(t, err)
	waitWarm(t, h, 1)
	e2e.Wait(t, "the record", func() bool { return len(ns.Pods("poolmgr.dev/state=serving")) == 1 })
	checkRecording(t, ns, "format2/crashed")
	must(t, h.Close(patient(t)))

	ns = e2e.NewNamespace(t)
	pods := restore(t, ns, readRecording(t, "format2/crashed"))
	h = newHost(t, recordedConfig(t, ns, true))
	e2e.Wait(t, "the adoption", func() bool { return len(events[poolmgr.PodAdopted](h)) > 0 })
	fn.ExistingOnly = true
	if got, err := h.try(fn); got.Name != pods[fn.Name] || err != nil {
		t.Errorf("its tenant got pod %s and %v, want %s", got, err, pods[fn.Name])
	}
	for _, fn.Tenant = range []string{"", "acme"} {
		if got, err := h.try(fn); !errors.Is(err, poolmgr.ErrNoPod) {
			t.Errorf("tenant %q got pod %s and %v, want ErrNoPod", fn.Tenant, got, err)
		}
	}
}
