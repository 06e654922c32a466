//go:build unix

package e2e_test

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/e2e"
	"github.com/poolmgr/poolmgr/kube"
)

func tableAt(revision int64) backend.Table {
	return backend.Table{Scope: "default", Revision: revision, Details: `{"format":1,"holders":["iaaaaaaaaaaaa"],"shards":[[0,1]]}`}
}

func leasesPath(ns *e2e.Namespace) string {
	return "/apis/coordination.k8s.io/v1/namespaces/" + ns.Name + "/leases"
}

func wantTable(t *testing.T, b backend.Replicated, want backend.Table) {
	t.Helper()
	if got, err := b.ReadTable(patient(t), want.Scope); got != want || err != nil {
		t.Errorf("the table is %+v and %v, want %+v", got, err, want)
	}
}

// watchTable returns a function that waits until a table is the latest that the watch has reported.
func watchTable(t *testing.T, b backend.Replicated) func(backend.Table) {
	var (
		running sync.WaitGroup
		mu      sync.Mutex
		latest  backend.Table
	)
	running.Go(func() {
		err := b.WatchTable(t.Context(), "default", func(table backend.Table) {
			mu.Lock()
			defer mu.Unlock()
			latest = table
		})
		if !errors.Is(err, context.Canceled) {
			t.Errorf("the watch ended with %v", err)
		}
	})
	t.Cleanup(running.Wait)
	return func(want backend.Table) {
		t.Helper()
		e2e.Wait(t, "the table to be reported", func() bool {
			mu.Lock()
			defer mu.Unlock()
			return latest == want
		})
	}
}

func TestTheTableNeedsOnlyTheFirstReleasesRoleAndGoesWithItsScope(t *testing.T) {
	ns := parallel(t)
	config := rest.AnonymousClientConfig(ns.REST)
	config.BearerToken = strings.TrimSpace(ns.Kubectl("create", "token", "default"))
	limited, err := kube.New(kube.Config{REST: config, Namespace: ns.Name})
	must(t, err)
	b := limited.(backend.Replicated)
	_, readErr := b.ReadTable(patient(t), "default")
	_, _, listErr := b.List(patient(t), "default")
	for i, err := range []error{
		readErr, listErr, b.ReplaceTable(patient(t), tableAt(1)), b.ReplaceTable(patient(t), tableAt(2)),
		b.WatchTable(patient(t), "default", func(backend.Table) {}),
	} {
		if !errors.Is(err, backend.ErrRefused) {
			t.Errorf("with no role, call %d returned %v, want ErrRefused", i, err)
		}
	}

	// This is deploy/rbac.yaml as it was first released. It has no update.
	ns.Kubectl("create", "role", "host", "--verb", "create,get,list,watch,patch,delete", "--resource", "pods,leases")
	ns.Kubectl("create", "rolebinding", "host", "--role", "host", "--serviceaccount", ns.Name+":default")
	e2e.Wait(t, "the role to be in force", func() bool {
		_, err := b.ReadTable(patient(t), "default")
		return err == nil
	})
	in, await := newInstance(t, limited), watchTable(t, b)
	name := in.create(tiny())
	must(t, b.ReplaceTable(patient(t), tableAt(1)))
	await(tableAt(1))
	ns.Requests()
	must(t, b.ReplaceTable(patient(t), tableAt(2)))
	if got := ns.Requests(); len(got) != 1 || got[0].String() != "patch leases" {
		t.Errorf("a write made the requests %v, want one patch", got)
	}
	await(tableAt(2))
	watchTable(t, b)(tableAt(2))
	if pods, heartbeats, err := b.List(patient(t), "default"); err != nil || len(pods) != 1 || pods[0].Pod.Name != name ||
		!slices.Equal(heartbeats, []backend.Heartbeat{in.heartbeat}) {
		t.Errorf("List returned %+v, %+v and %v", pods, heartbeats, err)
	}
	for _, r := range ns.Requests() {
		if !strings.Contains(r.URI, "poolmgr.dev%2Fscope%3Ddefault") || r.Verb == "list" && strings.Contains(r.URI, "resourceVersion") {
			t.Errorf("%s has no selector for the scope, or may be answered from a cache", r.URI)
		}
	}

	other := backend.Table{Scope: "other", Revision: 1}
	must(t, b.ReplaceTable(patient(t), other))
	ns.Kubectl("delete", "leases", "-l", "poolmgr.dev/scope=default")
	wantTable(t, b, backend.Table{Scope: "default"})
	wantTable(t, b, other)
	if err := b.ReplaceTable(patient(t), tableAt(3)); !errors.Is(err, backend.ErrConflict) {
		t.Errorf("a write to the removed table returned %v, want ErrConflict", err)
	}
	if leases := ns.Leases(); len(leases) != 1 {
		t.Errorf("the Leases are %+v, want only the other scope's table", leases)
	}
	must(t, b.ReplaceTable(patient(t), tableAt(1)))
	await(tableAt(1))
}

func TestTheTableIsStillWrittenAsRecorded(t *testing.T) {
	ns := parallel(t)
	b := newBackend(t, ns, false).(backend.Replicated)
	must(t, b.ReplaceTable(patient(t), backend.Table{Scope: "default", Revision: 1}))
	must(t, b.ReplaceTable(patient(t), tableAt(2)))
	var got, want coordinationv1.Lease
	must(t, ns.Do(http.MethodGet, leasesPath(ns)+"/poolmgr-table.default", nil, &got))
	if *record != "" {
		text, err := json.MarshalIndent(got, "", " ")
		must(t, err)
		must(t, os.WriteFile(filepath.Join(*record, "table.json"), append(text, '\n'), 0o644))
	}
	text, err := os.ReadFile(filepath.Join("..", "..", "kube", "testdata", "replicas", "table.json"))
	must(t, err)
	must(t, json.Unmarshal(text, &want))
	stored := func(l coordinationv1.Lease) []any {
		return []any{l.Name, l.Labels, l.Annotations, l.OwnerReferences, l.Spec}
	}
	if diff := cmp.Diff(stored(want), stored(got)); diff != "" {
		t.Errorf("(-recorded +got):\n%s", diff)
	}
}

func TestALeaseThatOnlyHasTheTablesNameIsLeftAlone(t *testing.T) {
	ns := parallel(t)
	b := newBackend(t, ns, false).(backend.Replicated)
	must(t, ns.Do(http.MethodPost, leasesPath(ns), coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{
		Name: "poolmgr-table.default", Annotations: map[string]string{"poolmgr.dev/revision": "1"},
	}}, nil))
	before := ns.Leases()
	_, readErr := b.ReadTable(patient(t), "default")
	for _, err := range []error{readErr, b.ReplaceTable(patient(t), tableAt(2))} {
		if !errors.Is(err, backend.ErrRefused) || !strings.Contains(err.Error(), "taken") {
			t.Errorf("got %v, want ErrRefused that says the name is taken", err)
		}
	}
	if diff := cmp.Diff(before, ns.Leases()); diff != "" {
		t.Errorf("(-before +after):\n%s", diff)
	}
}

func TestAListOfManyPagesIsWhole(t *testing.T) {
	ns := parallel(t)
	b := tappedBackend(t, ns, func(r *http.Request) error {
		if r.URL.Query().Has("limit") {
			setQuery(r, "limit", "1")
		}
		return nil
	})
	template := tiny()
	template.Pod.Spec.SchedulerName = "none"
	for range 3 {
		newInstance(t, b).create(template)
	}
	ns.Requests()
	pods, heartbeats, err := b.(backend.Replicated).List(patient(t), "default")
	if n := tally(ns.Requests()); len(pods) != 3 || len(heartbeats) != 3 || err != nil || n["list pods"] < 3 || n["list leases"] < 3 {
		t.Errorf("got %d pods, %d heartbeats and %v from the requests %v, want 3 of each", len(pods), len(heartbeats), err, n)
	}
}
