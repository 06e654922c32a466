package kube

import (
	"encoding/json"
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"

	"github.com/poolmgr/poolmgr/backend"
)

// The recording is from a real cluster, and is never made again.
func TestTheRecordedTableDecodesAndIsNoHeartbeat(t *testing.T) {
	var lease coordinationv1.Lease
	text, err := os.ReadFile(filepath.Join("testdata", "replicas", "table.json"))
	if err == nil {
		err = json.Unmarshal(text, &lease)
	}
	if err != nil {
		t.Fatal(err)
	}
	want := backend.Table{Scope: "default", Revision: 2, Details: `{"format":1,"holders":["iaaaaaaaaaaaa"],"shards":[[0,1]]}`}
	if got, ok := decodeTable(&lease, "default"); !ok || got != want {
		t.Errorf("the table is %+v (%t), want %+v", got, ok, want)
	}
	if _, ok := decodeHeartbeat(&lease, "default"); ok {
		t.Error("the table decodes as a heartbeat")
	}
	for text, want := range map[string]bool{tableSelector("default"): true, tableSelector("other"): false, scopeSelector("default"): false} {
		if selector, err := labels.Parse(text); err != nil || selector.Matches(labels.Set(lease.Labels)) != want {
			t.Errorf("selector %s: %v, want a match to be %t", text, err, want)
		}
	}
	if _, ok := decodeTable(&readRecording(t, "crashed").Leases[0], "default"); ok {
		t.Error("a heartbeat decodes as the table")
	}
}

func TestTheLongestScopesTableHasAValidName(t *testing.T) {
	if problems := validation.IsDNS1123Subdomain(tableName(strings.Repeat("s", 63))); len(problems) > 0 {
		t.Error(problems)
	}
}

// scripted returns a backend whose server gives these answers in turn, and a count of its requests.
// It is for answers that a real API server cannot be made to give.
func scripted(t *testing.T, answers ...any) (backend.Replicated, *atomic.Int32) {
	var requests atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		answer := answers[min(int(requests.Add(1)), len(answers))-1]
		w.Header().Set("Content-Type", "application/json")
		if err, ok := answer.(*apierrors.StatusError); ok {
			status := err.Status()
			status.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}
			w.Header().Set("Retry-After", "0")
			w.WriteHeader(int(status.Code))
			answer = status
		}
		_ = json.NewEncoder(w).Encode(answer)
	}))
	t.Cleanup(server.Close)
	b, err := New(Config{REST: &rest.Config{Host: server.URL}})
	if err != nil {
		t.Fatal(err)
	}
	return b.(backend.Replicated), &requests
}

func TestAListIsOneWholeSnapshotOrAnError(t *testing.T) {
	page := func(name, next string) corev1.PodList {
		pod := corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: scopeLabels("s", "i")}}
		pod.Labels[keyPod] = name
		return corev1.PodList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PodList"}, ListMeta: metav1.ListMeta{Continue: next}, Items: []corev1.Pod{pod}}
	}
	leases := metav1.TypeMeta{APIVersion: "coordination.k8s.io/v1", Kind: "LeaseList"}
	expired, broken := apierrors.NewResourceExpired("too old"), apierrors.NewServiceUnavailable("down")
	for name, c := range map[string]struct {
		answers []any
		want    []string // nil for an error
	}{
		"pages are joined":           {[]any{page("a", "1"), page("b", ""), leases}, []string{"a", "b"}},
		"an expiry starts it afresh": {[]any{page("a", "1"), expired, page("b", "1"), page("c", ""), leases}, []string{"b", "c"}},
		"it expires every time":      {[]any{page("a", "1"), expired, page("a", "1"), expired, page("a", "1"), expired}, nil},
		"a later page fails":         {[]any{page("a", "1"), broken}, nil},
		"the heartbeats fail":        {[]any{page("a", ""), broken}, nil},
		"the answer is no list":      {[]any{metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			b, requests := scripted(t, c.answers...)
			pods, _, err := b.List(t.Context(), "s")
			var got []string
			for _, p := range pods {
				got = append(got, p.Pod.Name)
			}
			if diff := cmp.Diff(c.want, got); diff != "" || (err != nil) != (c.want == nil) || int(requests.Load()) != len(c.answers) {
				t.Errorf("got %v after %d requests, and (-want +got):\n%s", err, requests.Load(), diff)
			}
		})
	}
}

func TestAWriteToTheTableThatMayHaveLandedIsNotRepeated(t *testing.T) {
	for _, revision := range []int64{1, 2} {
		b, requests := scripted(t, apierrors.NewTimeoutError("the store is slow", 0))
		err := b.ReplaceTable(t.Context(), backend.Table{Scope: "s", Revision: revision})
		if err == nil || errors.Is(err, backend.ErrConflict) || errors.Is(err, backend.ErrRefused) || requests.Load() != 1 {
			t.Errorf("revision %d: got %v after %d requests, want an unknown outcome after one", revision, err, requests.Load())
		}
	}
}
