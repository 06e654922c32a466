package bench

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
)

var (
	samples = flag.Int("samples", 100, "cold starts of each kind")
	bursts  = flag.Int("bursts", 9, "bursts of ten functions; there are a third as many of fifty")
)

// batch is how many samples are taken before the node is emptied, since it slows down as it fills.
const batch = 25

type times []time.Duration

func (t times) p50() time.Duration { return quantile(t, 0.5) }
func (t times) p95() time.Duration { return quantile(t, 0.95) }

func burst(n int, work func(i int) time.Duration) times {
	took := make(times, n)
	atOnce(n, func(i int) { took[i] = work(i) })
	return took
}

// coldStarts takes turns between the floor and a Manager, each on a node at rest. After each
// turn it calls also, with the Manager's pool full again.
func (r *rig) coldStarts(also func(h *host, turn int)) (ours, floor times) {
	for len(ours) < *samples {
		h := r.host(3, false)
		pods := r.floorPods(min(batch, *samples-len(ours)))
		h.rest()
		time.Sleep(time.Second)
		for _, pod := range pods {
			write := timed(func() { r.writeLabel(pod) })
			time.Sleep(calm / 3)
			floor = append(floor, max(write, timed(func() { r.loadDirectly(pod) }))+timed(func() { r.call(pod.Address) }))
			time.Sleep(calm)
			ours = append(ours, h.request(newName()))
			h.rest()
			also(h, len(ours))
		}
		r.clear(h)
	}
	return ours, floor
}

func (r *rig) report(ours, floor times) {
	atMost("Cold start p50, "+r.name, ours.p50(), floor.p50(), 1.25)
	atMost("Cold start p95, "+r.name, ours.p95(), floor.p95(), 1.5)
}

func BenchmarkColdStartTiny(b *testing.B) {
	r := newRig(b, tiny)
	var herd times
	sidecar := 0.0
	ours, floor := r.coldStarts(func(h *host, turn int) {
		if turn%5 != 0 {
			return
		}
		name, before := newName(), h.Stats().Environments[0].Specializations
		herd = append(herd, burst(10, func(int) time.Duration { return h.request(name) })...)
		if n := h.Stats().Environments[0].Specializations - before; n != 1 {
			b.Errorf("ten calls took %d specializations", n)
		}
		sidecar = max(sidecar, largestSidecar())
		h.rest()
	})
	r.report(ours, floor)
	atMost("10 calls at once to one cold function p95, against one", herd.p95(), ours.p95(), 2)
	if sidecar == 0 {
		b.Fatal("found no sidecar process")
	}
	within("The loader's peak resident memory", sidecar, 10, " MB")
}

func BenchmarkColdStartPython(b *testing.B) {
	r := newRig(b, python)
	r.report(r.coldStarts(func(*host, int) {}))
}

func largestSidecar() (megabytes float64) {
	files, _ := filepath.Glob("/proc/*/status")
	for _, file := range files {
		status, _ := os.ReadFile(file)
		if _, peak, _ := strings.Cut(string(status), "VmHWM:"); strings.HasPrefix(string(status), "Name:\tpoolmgr-loader\n") {
			var kibibytes float64
			_, _ = fmt.Sscan(peak, &kibibytes)
			megabytes = max(megabytes, kibibytes*1024/1e6)
		}
	}
	return megabytes
}

// BenchmarkColdStartService alternates between Managers with and without Services.
func BenchmarkColdStartService(b *testing.B) {
	r := newRig(b, tiny)
	var took [2]times
	for len(took[0]) < *samples {
		hosts := []*host{r.host(3, true), r.host(3, false)}
		hosts[0].rest()
		for range min(batch, *samples-len(took[0])) {
			for i, h := range hosts {
				hosts[1-i].rest()
				took[i] = append(took[i], h.request(newName()))
			}
		}
		r.clear(hosts...)
	}
	atMost("Cold start p50 with a Service, against without", took[0].p50(), took[1].p50(), 1.5)
}

func BenchmarkTenFunctions(b *testing.B) {
	r := newRig(b, tiny)
	var ours, floor times
	for i := range *bursts {
		// The kubelet looks once a second, so the bursts are spread evenly over that second.
		offset := time.Second * time.Duration(i) / time.Duration(*bursts)
		h := r.host(3, false)
		h.rest()
		time.Sleep(offset)
		ours = append(ours, burst(10, func(int) time.Duration { return h.request(newName()) })...)
		r.clear(h)

		ready := r.floorPods(3)
		time.Sleep(calm + offset)
		floor = append(floor, burst(10, func(i int) time.Duration {
			return timed(func() {
				if i < len(ready) {
					r.serve(ready[i])
				} else {
					r.serve(r.create(false)())
				}
			})
		})...)
		r.clear()
	}
	const work = "10 functions at once on a pool of 3 %s, against 3 ready pods and 7 created directly"
	atMost(fmt.Sprintf(work, "p50"), ours.p50(), floor.p50(), 1.25)
	atMost(fmt.Sprintf(work, "p95"), ours.p95(), floor.p95(), 1.25)
}

func BenchmarkFiftyFunctions(b *testing.B) {
	const n = 50
	r := newRig(b, tiny)
	var ours, floor times
	for range max(*bursts/3, 1) {
		h := r.host(n, false)
		h.rest()
		time.Sleep(3 * time.Second)
		ours = append(ours, burst(n, func(int) time.Duration { return h.request(newName()) })...)
		r.clear(h)

		pods := r.floorPods(n)
		time.Sleep(3 * time.Second)

		// The creates compete, as a refill would, but nobody waits for them.
		atOnce(2, func(creating int) {
			if creating == 1 {
				atOnce(n, func(int) { r.create(false) })
				return
			}
			floor = append(floor, burst(n, func(i int) time.Duration {
				return timed(func() {
					steps := []func(){func() { r.writeLabel(pods[i]) }, func() { r.loadDirectly(pods[i]) }}
					atOnce(2, func(step int) { steps[step]() })
					r.call(pods[i].Address)
				})
			})...)
		})
		r.clear()
	}
	atMost("50 functions at once on a pool of 50 p95, against writes, loads and creates", ours.p95(), floor.p95(), 1.25)
}

// BenchmarkHeapOnKubernetes leaves out the first pods, which bring one-time costs.
func BenchmarkHeapOnKubernetes(b *testing.B) {
	const first, more = 10, 50
	r := newRig(b, tiny)
	h := r.host(-1, false)
	check(b, h.SetEnvironment(poolmgr.Environment{Name: "env", Template: r.template(), MinWarm: -1, MaxWarm: -1}))
	after := func(n int) float64 {
		for range n / first {
			burst(first, func(int) time.Duration { return h.request(newName()) })
		}
		time.Sleep(time.Second)
		return heap()
	}
	before := after(first)
	within("Heap per specialized pod with `kube`", (after(more)-before)/more/1000, 8, " KB")
	r.clear(h)
}

func BenchmarkIdleInstance(b *testing.B) {
	r := newRig(b, tiny)
	h := r.host(1, false)
	for i := range 99 {
		check(b, h.SetEnvironment(poolmgr.Environment{Name: fmt.Sprint("env", i), Template: r.template()}))
	}
	h.rest()
	r.ns.Requests()
	time.Sleep(16 * time.Second)
	beats, others := 0, 0
	for _, request := range r.ns.Requests() {
		if request.String() == "patch leases" {
			beats++
		} else if request.Verb != "watch" {
			others++
		}
	}
	if beats == 0 {
		b.Fatal("the audit log shows no heartbeat")
	}
	within("API requests of an idle instance with 100 environments, besides heartbeat and watches", float64(others), 0, "")
	r.clear(h)
}
