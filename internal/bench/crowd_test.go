package bench

import (
	"context"
	"flag"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/e2e"
	"github.com/poolmgr/poolmgr/kube"
)

var poolSize = flag.Int("pool", 0, "pods in a pool on simulated nodes; without it those benchmarks are skipped")

// A crowd is a namespace for thousands of pods on simulated nodes.
type crowd struct {
	*testing.B
	ns *e2e.Namespace
	// token is a service account's. The API server never makes an administrator queue.
	token     string
	instances []string
}

func newCrowd(b *testing.B) *crowd {
	if *poolSize == 0 {
		b.Skip("hack/bench --large runs this")
	}
	c := &crowd{B: b, ns: e2e.NewNamespace(b)}
	c.ns.Kubectl("create", "rolebinding", "host", "--clusterrole=cluster-admin", "--serviceaccount="+c.ns.Name+":default")
	c.token = strings.TrimSpace(c.ns.Kubectl("create", "token", "default"))
	return c
}

func connect(admin *rest.Config, namespace, token string) (backend.Backend, error) {
	config := rest.AnonymousClientConfig(admin)
	config.BearerToken = token
	return kube.New(kube.Config{REST: config, Namespace: namespace})
}

func (c *crowd) backend() backend.Backend {
	b, err := connect(c.ns.REST, c.ns.Name, c.token)
	check(c.B, err)
	return b
}

func simulated(warm int) poolmgr.Environment {
	var t kube.Template
	t.Pod.Spec = corev1.PodSpec{
		Containers:   []corev1.Container{{Name: "runtime", Image: e2e.TinyImage}},
		NodeSelector: map[string]string{"simulated": "true"},
		Tolerations:  []corev1.Toleration{{Key: "simulated", Operator: corev1.TolerationOpExists}},
	}
	return poolmgr.Environment{Name: "env", Template: kube.WithLoader(t, e2e.LoaderImage), MinWarm: warm, MaxWarm: warm, Eager: true}
}

// startEmpty starts a Manager that has no pool yet, and whose Specializer does nothing.
func startEmpty(ctx context.Context, cfg poolmgr.Config) (poolmgr.Manager, error) {
	cfg.Specializer = poolmgr.SpecializerFunc(func(context.Context, backend.Pod, poolmgr.Function) error { return nil })
	cfg.Environments, cfg.IdleTimeout = []poolmgr.Environment{simulated(-1)}, time.Hour
	return poolmgr.New(ctx, cfg)
}

func (c *crowd) start(peers backend.Peers) poolmgr.Manager {
	log := slog.New(slog.NewTextHandler(os.Stdout, &slog.HandlerOptions{Level: slog.LevelWarn}))
	m, err := startEmpty(c.Context(), poolmgr.Config{Backend: c.backend(), Handover: true, Peers: peers, Logger: log})
	check(c.B, err)
	c.instances = append(c.instances, m.Stats().Instance)
	return m
}

// await is e2e.Wait for work that takes minutes on a busy machine. It looks seldom, since Stats
// of thousands of functions would take processors from the work.
func (c *crowd) await(what string, done func() bool) {
	for began := time.Now(); !done(); time.Sleep(200 * time.Millisecond) {
		if time.Since(began) > 5*time.Minute {
			c.Fatal("gave up waiting for " + what)
		}
	}
}

// rest waits until the cluster has caught up: no pod is starting or going, and for a second little
// was stored but the nodes' heartbeats.
func (c *crowd) rest() {
	quiet := func() bool {
		before := c.revision()
		time.Sleep(time.Second)
		return c.revision()-before < 15
	}
	unsettled := func(pod corev1.Pod) bool {
		return pod.DeletionTimestamp != nil || pod.Status.Phase != corev1.PodRunning
	}
	c.await("the cluster to rest", func() bool { return quiet() && !slices.ContainsFunc(c.ns.Pods(), unsettled) })
	heap() // that list is garbage
}

// revision returns how many writes the store has had.
func (c *crowd) revision() int {
	var list corev1.ConfigMapList
	check(c.B, c.ns.Do(http.MethodGet, "configmaps?limit=1", nil, &list))
	n, err := strconv.Atoi(list.ResourceVersion)
	check(c.B, err)
	return n
}

// measure times work that begins on a cluster at rest.
func (c *crowd) measure(what string, work func()) time.Duration {
	c.rest()
	took := timed(work)
	if c.Failed() {
		c.FailNow()
	}
	fmt.Printf("%s: %v\n", what, brief(took))
	return took
}

// clear ends the hosts and deletes every pod, so that the next benchmark has the cluster to itself.
func (c *crowd) clear(hosts ...poolmgr.Manager) {
	for _, m := range hosts {
		check(c.B, m.RemoveEnvironment("env"))
	}
	atOnce(len(hosts), func(i int) { check(c.B, hosts[i].Close(c.Context())) })
	c.rest()
}

// checkHeartbeats reports the longest time that an instance's Lease went without a successful write,
// until it was deleted or until now. One is due every 5 s, and is missed when it is half of that late.
func (c *crowd) checkHeartbeats(who string) {
	now, longest := time.Now(), time.Duration(0)
	requests := c.ns.Requests()
	for _, id := range c.instances {
		var stored []time.Time
		deleted := false
		for _, r := range requests {
			if r.Resource == "leases" && strings.Contains(r.Name, id) && r.Verb != "get" && r.Code < http.StatusMultipleChoices {
				stored, deleted = append(stored, r.Answered), deleted || r.Verb == "delete"
			}
		}
		if len(stored) == 0 {
			c.Fatalf("the audit log shows no heartbeat of %s", id)
		}
		if !deleted {
			stored = append(stored, now)
		}
		slices.SortFunc(stored, time.Time.Compare)
		for i := range stored[1:] {
			longest = max(longest, stored[i+1].Sub(stored[i]))
		}
	}
	fmt.Printf("longest time between heartbeats: %v\n", brief(longest))
	within("The longest time between two heartbeats, "+who, longest.Seconds(), 7.5, " s")
}
