package kube

import (
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/poolmgr/poolmgr/backend"
	stored "github.com/poolmgr/poolmgr/internal/format"
)

func TestATenantsPodThatFormatTwoRecordedDecodesWhole(t *testing.T) {
	r := readRecording(t, "../format2/crashed")
	pod := &r.Pods[0]
	got := statusOf(pod)
	record := backend.Record{
		Owner: *r.Leases[0].Spec.HolderIdentity, State: backend.StateServing, Environment: "tiny", Function: "notebook", Version: "v1",
		Fingerprint: "a465b67173dac1edabb70daffa563eef", Details: pod.Annotations["poolmgr.dev/details"],
	}
	if diff := cmp.Diff(record, got.Record); diff != "" || got.Phase != backend.Ready || !podInScope(pod, "default") {
		t.Errorf("the pod is %v, with the record (-want +got):\n%s", got.Phase, diff)
	}
	want := stored.Pod{
		Format: 2, Mode: stored.Stateful, MaxPods: 100, IdleTimeout: time.Hour, Labels: "egress=none,example.com/plan=free",
		Tenant: "acme/eu", MaxLife: 40 * 365 * 24 * time.Hour, LoadedAt: 1798543536383,
	}
	if details, ok := stored.DecodePod(got.Record.Details); !ok || details != want {
		t.Errorf("its details are %+v (%t), want %+v", details, ok, want)
	}
}

func TestARecordedReservedPodIsNeitherGenericNorAFunctions(t *testing.T) {
	got := statusOf(&readRecording(t, "../reserved/crashed").Pods[0]).Record
	if _, trusted := stored.DecodePod(got.Details); trusted || got.State != backend.StateReserved || got.Function != stored.ReservedFunction || got.Details != stored.ReservedDetails {
		t.Errorf("its record is %+v, and trusted: %t", got, trusted)
	}
}
