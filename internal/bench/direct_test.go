package bench

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/format"
)

// direct makes the floors' requests for a pool's worth of pods: those of a Manager, with no Manager.
type direct struct {
	*crowd
	api   backend.Backend
	pods  []string
	owner int // of owners
}

var owners = [2]string{"floor-a", "floor-b"}

func newDirect(c *crowd) *direct {
	d := &direct{crowd: c, api: c.backend()}
	for _, owner := range owners {
		check(c.B, d.api.CreateHeartbeat(c.Context(), backend.Heartbeat{Scope: floorScope, Instance: owner, Beat: 1}))
	}
	return d
}

// each does work for every pod, width at a time.
func (d *direct) each(width int, work func(pod string)) {
	var next atomic.Int32
	atOnce(width, func(int) {
		for i := next.Add(1); int(i) <= len(d.pods); i = next.Add(1) {
			work(d.pods[i-1])
		}
	})
}

func (d *direct) record(pod string, owner int, state backend.State) backend.Record {
	r := backend.Record{Owner: owners[owner], State: state, Environment: "env", Fingerprint: "0123456789abcdef"}
	if state != backend.StateWarm {
		r.Function, r.Details = pod, format.Pod{Mode: "shared", MaxPods: 100, IdleTimeout: time.Hour}.Encode()
	}
	return r
}

// fill creates the pods, and watches until all are ready.
func (d *direct) fill(width int) {
	d.pods = make([]string, *poolSize)
	for i := range d.pods {
		d.pods[i] = newName()
	}
	ctx, stop := context.WithCancel(d.Context())
	var watching sync.WaitGroup
	defer watching.Wait()
	defer stop()
	var ready atomic.Int32
	seen := map[string]bool{}
	watching.Go(func() {
		_ = d.api.Watch(ctx, floorScope, backend.Watcher{
			Pod: func(s backend.Status) {
				if s.Phase == backend.Ready && !seen[s.Pod.Name] {
					seen[s.Pod.Name] = true
					ready.Add(1)
				}
			},
			PodGone: func(string) {}, Heartbeat: func(backend.Heartbeat) {}, HeartbeatGone: func(string) {}, Synced: func() {},
		})
	})
	template := simulated(0).Template
	d.each(width, func(pod string) {
		check(d.B, d.api.CreatePod(ctx, backend.CreateRequest{
			Scope: floorScope, Name: pod, Template: template, Record: d.record(pod, d.owner, backend.StateWarm), MaxFunctionTimeout: 5 * time.Minute,
		}))
	})
	d.await("the floor's pods", func() bool { return int(ready.Load()) == len(d.pods) || d.Failed() })
}

func (d *direct) write(pod string, owner int, state backend.State) {
	_, err := d.api.UpdatePod(d.Context(), backend.UpdateRequest{
		Scope: floorScope, Name: pod, If: backend.Condition{Owner: owners[d.owner]}, Record: d.record(pod, owner, state),
	})
	check(d.B, err)
}

func (d *direct) mark(width int) {
	d.each(width, func(pod string) { d.write(pod, d.owner, backend.StateSpecializing) })
}

// handOver offers and adopts each pod twice, which is as many writes as for two pools' worth.
func (d *direct) handOver(width int) {
	for range 2 {
		d.each(width, func(pod string) {
			d.write(pod, d.owner, backend.StateOffered)
			d.write(pod, 1-d.owner, backend.StateServing)
		})
		d.owner = 1 - d.owner
	}
}

func (d *direct) empty() {
	check(d.B, d.ns.Do("DELETE", "pods?gracePeriodSeconds=0&labelSelector=poolmgr.dev/scope="+floorScope, nil, nil))
}
