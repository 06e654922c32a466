//go:build unix

package e2e_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/e2e"
	"github.com/poolmgr/poolmgr/internal/shard"
)

// The Role is the first release's.
const fleetManifests = `
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: host}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, get, list, watch, patch, delete]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, get, list, watch, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: host}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: host}
subjects: [{kind: ServiceAccount, name: default}]
---
apiVersion: v1
kind: Service
metadata: {name: host}
spec: {selector: {app: host}, ports: [{port: 8080}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: host}
spec:
  replicas: 3
  strategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  selector: {matchLabels: {app: host}}
  template:
    metadata: {labels: {app: host}}
    spec:
      shareProcessNamespace: true # or it would be process 1, which cannot kill itself
      terminationGracePeriodSeconds: 120
      containers:
        - name: host
          image: %s
          args: [-image=%s, -heartbeat-timeout=%v, -max-function-timeout=%v]
          readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1, timeoutSeconds: 5}
`

// A fleet is three replicas of internal/e2e/host behind a Service.
type fleet struct {
	*testing.T
	ns      *e2e.Namespace
	service string // its cluster IP and port, which need no DNS
}

func newFleet(t *testing.T, ns *e2e.Namespace, image string, maxFunctionTimeout time.Duration) *fleet {
	f := &fleet{T: t, ns: ns}
	ns.Apply(fmt.Sprintf(fleetManifests, image, e2e.TinyImage, heartbeatTimeout, maxFunctionTimeout))
	t.Cleanup(func() {
		if t.Failed() {
			out, _ := ns.TryKubectl("", "logs", "--selector=app=host", "--prefix", "--tail=60")
			t.Log(out)
		}
	})
	f.await(3)
	f.service = ns.Services()[0].Spec.ClusterIP + ":8080"
	e2e.Wait(t, "the Service to be routed", func() bool { _, err := e2e.Get(f.service, "/stats"); return err == nil })
	return f
}

func (f *fleet) path() string { return "/apis/apps/v1/namespaces/" + f.ns.Name + "/deployments/host" }

// change patches the Deployment's spec, and waits until it has n replicas that are up to date and ready.
func (f *fleet) change(n int, spec string) {
	f.Helper()
	must(f, f.ns.Do(http.MethodPatch, f.path(), json.RawMessage(`{"spec":`+spec+`}`), nil))
	f.await(n)
}

func (f *fleet) await(n int) {
	f.Helper()
	e2e.Wait(f, fmt.Sprint(n, " replicas"), func() bool {
		var d appsv1.Deployment
		must(f, f.ns.Do(http.MethodGet, f.path(), nil, &d))
		s := d.Status
		return s.ObservedGeneration == d.Generation && int(s.Replicas) == n && int(s.UpdatedReplicas) == n && int(s.ReadyReplicas) == n
	})
}

// A replica is one running host.
type replica struct {
	address string
	poolmgr.Stats
}

// replicas returns those that are not stopping.
func (f *fleet) replicas() (all []replica) {
	f.Helper()
	for _, pod := range slices.DeleteFunc(f.ns.Pods("app=host"), func(p corev1.Pod) bool { return p.DeletionTimestamp != nil }) {
		all = append(all, f.replicaAt(pod.Status.PodIP+":8080"))
	}
	return all
}

func (f *fleet) replicaAt(address string) replica {
	f.Helper()
	r := replica{address: address}
	text, err := e2e.Get(address, "/stats")
	must(f, err)
	must(f, json.Unmarshal([]byte(text), &r.Stats))
	return r
}

// settle waits until no replica is stopping, and the shards are shared evenly.
func (f *fleet) settle() (all []replica) {
	f.Helper()
	e2e.Wait(f, "the shards to settle", func() bool {
		all = f.replicas()
		return len(f.ns.Pods("app=host")) == len(all) && !slices.ContainsFunc(all, func(r replica) bool {
			return r.Shards < 64/len(all) || r.Shards > 64/len(all)+1 || len(r.Peers) != len(all)-1
		})
	})
	return all
}

// homeOf returns the instance that the stored table names for a function.
func (f *fleet) homeOf(function string) string {
	f.Helper()
	stored, err := newBackend(f, f.ns, false).(backend.Replicated).ReadTable(patient(f), "default")
	must(f, err)
	table, err := shard.Decode(stored.Revision, stored.Details)
	must(f, err)
	return table.Shards[shard.Of(function)].Holder
}

// A report is a tiny runtime's own account of one request.
type report struct {
	Pod          string
	Count        int
	Began, Ended time.Time
}

// ask posts, because net/http would hide a failed GET by sending it again.
func ask(address, function string, sleep time.Duration) (r report, err error) {
	text, err := e2e.Answer(e2e.Client.Post(fmt.Sprintf("http://%s/%s?report&sleep=%v", address, function, sleep), "text/plain", strings.NewReader("x")))
	if err != nil {
		return r, fmt.Errorf("%s: %w", function, err)
	}
	return r, json.Unmarshal([]byte(text), &r)
}

func (f *fleet) ask(address, function string) report {
	f.Helper()
	r, err := ask(address, function, 0)
	must(f, err)
	return r
}

// load calls a function from several callers until stop is called. No call may fail.
func (f *fleet) load(address, function string, callers int, sleep time.Duration) (stop func() []report) {
	var (
		mu      sync.Mutex
		reports []report
		wg      sync.WaitGroup
	)
	ctx, cancel := context.WithCancel(f.Context())
	for range callers {
		wg.Go(func() {
			for ctx.Err() == nil {
				r, err := ask(address, function, sleep)
				if err != nil {
					f.Errorf("under load, at %v: %v", time.Now().Format(time.TimeOnly), err)
					return
				}
				mu.Lock()
				reports = append(reports, r)
				mu.Unlock()
			}
		})
	}
	stop = func() []report {
		cancel()
		wg.Wait()
		return slices.SortedFunc(slices.Values(reports), func(a, b report) int { return a.Began.Compare(b.Began) })
	}
	f.Cleanup(func() { stop() })
	return stop
}

// crowding returns the most requests that ran at once, and the longest time in which none began.
// The reports are in the order in which they began.
func crowding(reports []report) (most int, longestGap time.Duration) {
	var running []report
	for i, r := range reports {
		running = append(slices.DeleteFunc(running, func(other report) bool { return !other.Ended.After(r.Began) }), r)
		most, longestGap = max(most, len(running)), max(longestGap, r.Began.Sub(reports[max(i-1, 0)].Began))
	}
	return most, longestGap
}
