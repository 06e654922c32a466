package bench

import (
	"net/http"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/internal/e2e"
	"github.com/poolmgr/poolmgr/kube"
)

// distant adds a delay to each API request.
type distant struct {
	http.RoundTripper
	delay time.Duration
}

func (d distant) RoundTrip(request *http.Request) (*http.Response, error) {
	time.Sleep(d.delay)
	return d.RoundTripper.RoundTrip(request)
}

// reservingHost has a pool of 3, of which it reserves so many.
func (r *rig) reservingHost(reserve int, delay time.Duration) *host {
	config := rest.CopyConfig(r.ns.REST)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return distant{next, delay} })
	cluster, err := kube.New(kube.Config{REST: config, Namespace: r.ns.Name})
	check(r.B, err)
	h := r.hostWith(3, poolmgr.Config{Backend: cluster, Scope: newName()})
	check(r.B, h.SetEnvironment(poolmgr.Environment{Name: "env", Template: r.template(), MinWarm: h.warm, Eager: true, Reserve: reserve}))
	h.rest()
	e2e.Wait(h, "reserved pods", func() bool { return h.Stats().Environments[0].Reserved == reserve })
	return h
}

// BenchmarkReservedPods takes turns between three Managers and the sidecar alone, each on a node at rest.
func BenchmarkReservedPods(b *testing.B) {
	r := newRig(b, tiny)
	var plain, reserved, delayed, direct times
	for len(direct) < *samples {
		hosts := []*host{r.reservingHost(0, 0), r.reservingHost(3, 0), r.reservingHost(3, 20*time.Millisecond)}
		pods := r.floorPods(min(batch/2, *samples-len(direct)))
		time.Sleep(time.Second)
		for _, pod := range pods {
			direct = append(direct, timed(func() { r.serve(pod) }))
			time.Sleep(calm)
			for i, took := range []*times{&plain, &reserved, &delayed} {
				*took = append(*took, hosts[i].request(newName()))
				hosts[i].rest()
			}
		}
		r.clear(hosts...)
	}
	const work = "Cold start p50 from a reserved pod, tiny, "
	atMost(work+"against no reserving", reserved.p50(), plain.p50(), 0.5)
	atMost(work+"against the same load straight to the sidecar and one call", reserved.p50(), direct.p50(), 1.5)
	atMost(work+"with 20 ms added to each API request, against none", delayed.p50(), reserved.p50(), 1.2)
}
