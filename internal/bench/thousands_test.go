package bench

import (
	"flag"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/internal/shard"
)

// The floors run at each of two concurrencies, and the better counts.
var (
	narrow = flag.Int("narrow", 8, "requests that a floor has in flight in the first round, on simulated nodes")
	wide   = flag.Int("wide", 64, "the same in the second")
)

// A fleet is one instance or several replicas, and the functions that they have loaded.
type fleet struct {
	*crowd
	hosts     []poolmgr.Manager
	functions []string
}

func (f *fleet) sum(of func(poolmgr.EnvironmentStats) int) (n int) {
	for _, m := range f.hosts {
		n += of(m.Stats().Environments[0])
	}
	return n
}

func warm(e poolmgr.EnvironmentStats) int    { return e.Pods.Warm }
func serving(e poolmgr.EnvironmentStats) int { return e.Pods.Serving }
func spare(e poolmgr.EnvironmentStats) int   { return e.Pods.Warm + e.Pods.Starting }
func loads(e poolmgr.EnvironmentStats) int   { return int(e.Specializations) }

// fill gives the hosts a pool's worth of warm pods between them.
func (f *fleet) fill() time.Duration {
	return f.measure("filling", func() {
		for i, m := range f.hosts {
			check(f.B, m.SetEnvironment(simulated((*poolSize+i)/len(f.hosts))))
		}
		f.await("full pools", func() bool { return f.sum(warm) == *poolSize })
	})
}

// call calls each function once, all at once, on the hosts in turn.
func (f *fleet) call(names []string) {
	atOnce(len(names), func(i int) {
		use(f.B, f.hosts[i%len(f.hosts)], poolmgr.Function{Name: names[i], Environment: "env"}, 1)
	})
}

// coldStarts uses the pools up. Their refill competes, and is then called off.
func (f *fleet) coldStarts() time.Duration {
	names := make([]string, *poolSize)
	for i := range names {
		names[i] = newName()
	}
	f.functions = append(f.functions, names...)
	took := f.measure("cold starts", func() { f.call(names) })
	for _, m := range f.hosts {
		env := simulated(-1)
		env.MaxPods = serving(m.Stats().Environments[0]) // without a cap, pods that are starting go slowly
		check(f.B, m.SetEnvironment(env))
	}
	f.await("the refill to be called off", func() bool { return f.sum(spare) == 0 })
	for _, m := range f.hosts {
		check(f.B, m.SetEnvironment(simulated(-1)))
	}
	return took
}

// handOver times the hosts' closing, one by one, each beside a successor that is running already.
func (f *fleet) handOver(successor func() poolmgr.Manager) (took time.Duration) {
	for i, old := range f.hosts {
		f.hosts[i] = successor()
		took += f.measure("handing over", func() {
			check(f.B, old.Close(f.Context()))
			f.await("every pod to be adopted", func() bool { return f.sum(serving) == len(f.functions) })
		})
	}
	if f.call(f.functions); f.sum(loads) != 0 {
		f.Fatalf("there were %d cold starts after the handover", f.sum(loads))
	}
	return took
}

// A contest compares the mean of a Manager's times with the best of the floor's.
type contest struct {
	floors times
	total  time.Duration
}

func (c *contest) add(floor, ours time.Duration) {
	c.floors, c.total = append(c.floors, floor), c.total+ours
}

func (c *contest) report(work string, target float64) {
	atMost(work, c.total/time.Duration(len(c.floors)), slices.Min(c.floors), target)
}

func BenchmarkThousandsAlone(b *testing.B) {
	c, n := newCrowd(b), *poolSize
	start := func() poolmgr.Manager { return c.start(nil) }
	f, d := &fleet{crowd: c, hosts: []poolmgr.Manager{start()}}, newDirect(c)
	var cold, handover contest
	var peak, atRest []float64
	heaps := func() {
		p, r := c.startingHeap()
		peak, atRest = append(peak, p), append(atRest, r)
	}
	floor := func(what string, work func(width int), width int) time.Duration {
		return c.measure(fmt.Sprintf("floor of %s, %d at a time", what, width), func() { work(width) })
	}
	widths := []int{*narrow, *wide}
	var floorFills, fills times // the scheduler slows as the cluster fills, so those on an empty one are compared
	for _, width := range widths {
		floorFills = append(floorFills, floor("filling", d.fill, width))
		d.empty()
	}
	for _, width := range widths {
		d.empty()
		fills = append(fills, f.fill())
		heaps()
		d.fill(*wide)
		cold.add(floor("cold starts", d.mark, width), f.coldStarts())
	}
	for _, width := range widths {
		handover.add(floor("handing over", d.handOver, width), f.handOver(start))
	}
	d.empty()
	f.fill()
	heaps()

	atMost(fmt.Sprintf("Filling a pool of %d, against creating the pods", n), fills[0], slices.Min(floorFills), 1.25)
	cold.report(fmt.Sprintf("%d cold starts at once, against as many conditional writes", n), 1.25)
	handover.report(fmt.Sprintf("Handing over %d pods, against two writes for each", 2*n), 1.5)
	megabytes := func(work string, figure, against float64, target string, met bool) {
		row(work, fmt.Sprintf("%.1f MB", figure), fmt.Sprintf("%.1f MB", against), fmt.Sprintf("%.2f×", figure/against), target, met)
	}
	megabytes(fmt.Sprintf("A host's peak heap as it starts beside %d pods, against its heap at rest", 3*n), peak[2], atRest[2], "none", true)
	few, many := peak[0]-atRest[0], peak[2]-atRest[2]
	megabytes(fmt.Sprintf("That peak less the heap at rest, against the same beside %d pods", n), many, few, "≤ 1.5×", many <= 1.5*few)
	c.checkHeartbeats("one instance")
	c.clear(f.hosts...)
}

func BenchmarkThousandsWithReplicas(b *testing.B) {
	c := newCrowd(b)
	f := &fleet{crowd: c}
	join := func() poolmgr.Manager {
		m := c.start(onLoopback(b))
		share := shard.Count / (len(f.hosts) + 1)
		c.await("a share of the shards", func() bool { return m.Stats().Shards >= share })
		return m
	}
	for range 3 {
		f.hosts = append(f.hosts, join())
	}
	for range 2 {
		f.fill()
		f.coldStarts()
	}
	f.handOver(join)
	f.fill()
	fourth := join()
	c.rest()
	c.checkHeartbeats("three replicas")
	c.clear(append(f.hosts, fourth)...)
}
