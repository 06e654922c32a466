//go:build unix

package e2e_test

import (
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/e2e"
)

func TestAWatchThatTheServerEndsInGoodOrderGoesOnWithNoNewListing(t *testing.T) {
	ns := parallel(t)
	var watches atomic.Int32
	b := tappedBackend(t, ns, func(r *http.Request) error {
		if isWatch(r) {
			watches.Add(1)
			setQuery(r, "timeoutSeconds", "3")
		}
		return nil
	})
	in, v := newInstance(t, b), watch(t, b)
	e2e.Wait(t, "both watches to be opened again", func() bool { return watches.Load() >= 4 })
	v.await(in.create(tiny()), backend.Ready, "")
	if n := tally(ns.Requests()); n["list pods"] != 1 || n["list leases"] != 1 {
		t.Errorf("the requests were %v, want one listing of each", n)
	}
}

func TestAfterAnExpiredWatchTheDeletesInTheGapAreNoticed(t *testing.T) {
	ns := alone(t)
	forgetful := func() bool {
		out, _ := ns.TryKubectl("", "get", "--raw", "/api/v1/pods?watch=1&resourceVersion=1&timeoutSeconds=1")
		return strings.Contains(out, "too old resource version")
	}
	if !forgetful() { // an API server that has never restarted remembers every change
		e2e.Cluster(t, "kill", "kube-apiserver", "1")
		e2e.Wait(t, "the API server to restart", forgetful)
	}
	t.Parallel()
	var expire, gap atomic.Bool
	h := newHost(t, poolmgr.Config{Environments: pool(tiny(), 1), Backend: tappedBackend(t, ns, func(r *http.Request) error {
		switch {
		case isWatch(r) && expire.Load():
			setQuery(r, "resourceVersion", "1") // the real server answers that this is too old
		case isWatch(r):
			setQuery(r, "timeoutSeconds", "3")
		case gap.Load() && r.URL.Query().Has("labelSelector"):
			return errors.New("the test holds the gap open")
		}
		return nil
	})})
	old := h.call("f")
	waitWarm(t, h, 1)
	gap.Store(true)
	expire.Store(true)
	e2e.Wait(t, "the watch to break", func() bool { return h.Stats().BackendError != "" })
	warm := living(ns, "poolmgr.dev/state=warm")[0]
	must(t, errors.Join(forceDelete(ns, old.Name), forceDelete(ns, warm)))
	expire.Store(false)
	gap.Store(false)

	h.waitRemoved(old.Name)
	h.waitRemoved(warm)
	h.call("f")
	if problem := h.Stats().BackendError; problem != "" {
		t.Errorf("the Manager still reports %q", problem)
	}
}

func TestAListingWhoseTokenExpiresStartsAgainAndSyncsOnAllOfIt(t *testing.T) {
	const pods = 505
	e2e.Need(t, "POOLMGR_E2E_CLUSTER")
	ns := parallel(t)
	in, template := newInstance(t, newBackend(t, ns, false)), tiny()
	template.Pod.Spec.SchedulerName = "none"
	var creates errgroup.Group
	creates.SetLimit(4)
	for i := range pods {
		creates.Go(func() error { return in.tryCreate(fmt.Sprint("pod-", i), template) })
	}
	must(t, creates.Wait())
	// The store forgets its first revision only after minutes. To ask again once it has is an error.
	e2e.Cluster(t, "exec", "sh", "-c", `busybox wget -Y off -qO- --post-data '{"revision": 2}' http://127.0.0.1:2379/v3/kv/compaction || true`)

	var expire atomic.Bool
	b := tappedBackend(t, ns, func(r *http.Request) error {
		token, err := base64.RawURLEncoding.DecodeString(r.URL.Query().Get("continue"))
		if len(token) == 0 || !expire.Swap(false) {
			return err
		}
		setQuery(r, "continue", base64.RawURLEncoding.EncodeToString(regexp.MustCompile(`"rv":\d+`).ReplaceAll(token, []byte(`"rv":1`))))
		return forceDelete(ns, living(ns, "poolmgr.dev/pod+in+(pod-0,pod-1)")[0]) // of the first page
	})
	wantOneExpiry := func() {
		t.Helper()
		var codes []int
		for _, r := range ns.Requests() {
			if r.String() == "list pods" {
				codes = append(codes, r.Code)
			}
		}
		if slices.Sort(codes); !slices.Equal(codes, []int{200, 200, 200, 410}) {
			t.Errorf("the pages were answered with %v, want one, an expiry, and two more", codes)
		}
	}
	expire.Store(true)
	v := watch(t, b)
	v.stop()
	<-v.ended
	if len(v.history) != pods || !slices.Equal(v.gone, []string{"pod-0"}) {
		t.Errorf("the watch synced on %d pods, with %v gone; want %d, with pod-0 gone", len(v.history), v.gone, pods)
	}
	wantOneExpiry()
	expire.Store(true)
	newHost(t, poolmgr.Config{Backend: b, HeartbeatTimeout: 10 * time.Minute})
	wantOneExpiry()
}

// The heartbeat is so slow here that only the connection's own pings can notice.
func TestAConnectionThatGoesSilentIsReplacedWithinSeconds(t *testing.T) {
	e2e.Need(t, "POOLMGR_E2E_CLUSTER")
	ns := parallel(t)
	r := startRouter(t, ns, "-heartbeat-timeout=10m", "-max-function-timeout=1m")
	waitWarm(t, r, 3)
	old := call(t, r, "/one")
	waitWarm(t, r, 3)

	e2e.Cluster(t, "stall", strconv.Itoa(r.Process.Pid), "60")
	began := time.Now()
	must(t, forceDelete(ns, old))
	call(t, r, "/two") // its write goes out on the dead connection
	e2e.Wait(t, "the router to notice the delete", func() bool {
		return !slices.ContainsFunc(r.Stats().Functions, func(f poolmgr.FunctionStats) bool { return f.Name == "one" })
	})
	took := time.Since(began)
	t.Logf("a write and the watch recovered in %v", took.Round(time.Millisecond))
	if took > 20*time.Second {
		t.Error("want a few seconds, well short of client-go's own 45")
	}
	if call(t, r, "/one") == old {
		t.Error("the deleted pod is still in use")
	}
}
