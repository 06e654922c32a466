package fake_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/backend/backendtest"
	"github.com/poolmgr/poolmgr/fake"
)

func TestTheFakeConforms(t *testing.T) {
	t.Parallel()
	b := fake.New()
	b.SetNodes("one", "two")
	backendtest.Run(t, backendtest.Config{
		Backend:       b,
		Template:      "python",
		OtherTemplate: "node",
		Crash:         func(p backend.Pod) { b.Kill(p.Name, backend.Cause{Kind: backend.OutOfMemory}) },
		CrashCause:    backend.Cause{Kind: backend.OutOfMemory},
		Print:         func(p backend.Pod, text string) { b.Print(p.Name, text) },
		Labels:        b.Labels,
		Evict:         func(p backend.Pod) { b.Evict(p.Name) },
	})
}

var warm = backend.Record{Owner: "me", State: backend.StateWarm}

func request(name string) backend.CreateRequest {
	return backend.CreateRequest{Scope: "s", Name: name, Record: warm}
}

func create(t testing.TB, b *fake.Backend, names ...string) {
	t.Helper()
	for _, name := range names {
		if err := b.CreatePod(t.Context(), request(name)); err != nil {
			t.Fatal(err)
		}
	}
}

func equal(t *testing.T, want, got any) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

// watch starts a watch. Its result waits a minute, and checks what was reported since its last call.
func watch(t *testing.T, b *fake.Backend) func(want ...string) {
	var (
		mu    sync.Mutex
		lines []string
		start = time.Now()
	)
	add := func(line string) {
		mu.Lock()
		defer mu.Unlock()
		lines = append(lines, fmt.Sprint(time.Since(start), " ", line))
	}
	go func() {
		add(b.Watch(t.Context(), "s", backend.Watcher{
			Pod:           func(s backend.Status) { add(fmt.Sprint(s.Pod, " ", s.Phase, " ", s.Pod.Address, s.Reason)) },
			PodGone:       func(name string) { add(name + " gone") },
			Heartbeat:     func(backend.Heartbeat) {},
			HeartbeatGone: func(string) {},
			Synced:        func() { add("synced") },
		}).Error())
	}()
	synctest.Wait()
	return func(want ...string) {
		t.Helper()
		time.Sleep(time.Minute)
		mu.Lock()
		defer mu.Unlock()
		equal(t, want, lines)
		lines = nil
	}
}

func TestPodsStartAsPlanned(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fake.New()
		b.SetStart(func(req backend.CreateRequest) fake.Start {
			return map[string]fake.Start{
				"slow":    {Delay: time.Second},
				"blocked": {Block: "no image"},
				"failing": {Delay: 2 * time.Second, Fail: "exit 1"},
				"removed": {Delay: 3 * time.Second},
			}[req.Name]
		})
		b.SetAddresses(func(n int) string { return fmt.Sprintf("[fd00::%d]:80", n) })
		expect := watch(t, b)
		create(t, b, "slow", "blocked", "failing", "removed")
		b.Remove("removed")
		expect("0s synced", "0s slow pending ", "0s blocked blocked no image", "0s failing pending ", "0s removed pending ",
			"0s removed gone", "1s slow ready [fd00::1]:80", "2s failing failed exit 1")
		b.SetPhase("blocked", backend.Ready, "")
		b.SetPhase("failing", backend.Ready, "")
		b.SetPhase("missing", backend.Ready, "")
		b.SetPhase("slow", 99, "")
		expect("1m0s blocked ready [fd00::2]:80")
	})
}

func TestATerminatingPodNoLongerHoldsItsOwnersHeartbeat(t *testing.T) {
	var b fake.Backend
	h := backend.Heartbeat{Scope: "s", Instance: "me", Beat: 1}
	equal(t, nil, b.CreateHeartbeat(t.Context(), h))
	equal(t, []backend.Heartbeat{h}, b.Heartbeats())
	create(t, &b, "a", "b")
	b.SetPhase("a", backend.Deleting, "")
	b.Remove("a")
	equal(t, true, errors.Is(b.DeleteHeartbeat(t.Context(), h), backend.ErrConflict))
	b.SetPhase("b", backend.Deleting, "")
	equal(t, nil, b.DeleteHeartbeat(t.Context(), h))
	equal(t, backend.Deleting, b.Statuses()[0].Phase)
}

func TestAVanishedPodsAddressIsReusedBeforeItsEndIsHeardOf(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fake.New()
		b.ReuseAddresses(true)
		create(t, b, "a")
		expect := watch(t, b)
		reveal := b.Vanish("a")
		create(t, b, "b")
		expect("0s a ready 240.0.0.1:8888", "0s synced", "0s b ready 240.0.0.1:8888")
		reveal()
		reveal()
		expect("1m0s a gone")
	})
}

func TestAFailedPodFreesItsAddressOnce(t *testing.T) {
	b := fake.New()
	b.ReuseAddresses(true)
	create(t, b, "a")
	b.SetPhase("a", backend.Failed, "killed")
	create(t, b, "b")
	b.Remove("a")
	create(t, b, "c")
	pods := b.Pods()
	equal(t, []string{"240.0.0.1:8888", "240.0.0.2:8888"}, []string{pods[0].Address, pods[1].Address})
}

func TestFaultsStayOnTheirConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		good := fake.New()
		bad := good.Connect()
		expectGood, expectBad := watch(t, good), watch(t, bad)
		bad.SetLag(3 * time.Second)
		create(t, bad, "a")
		bad.SetLag(0)
		good.Remove("a")
		expectGood("0s synced", "0s a ready 240.0.0.1:8888", "0s a gone")
		expectBad("0s synced", "3s a ready 240.0.0.1:8888", "3s a gone")

		bad.SetLag(time.Second)
		create(t, good, "b")
		bad.BreakWatches()
		expectBad("2m0s fake: the watch broke")

		expectBad = watch(t, bad)
		bad.SetOutage(true)
		equal(t, true, bad.CreatePod(t.Context(), request("c")) != nil)
		expectBad("0s fake: the cluster cannot be reached")
		watch(t, bad)("0s fake: the cluster cannot be reached")
		expectGood("2m0s b ready 240.0.0.2:8888")
		bad.SetOutage(false)
		create(t, bad, "c")
	})
}

func TestAHookCanLandAWriteAfterItsCallHasFailed(t *testing.T) {
	b := fake.New()
	create(t, b, "a")
	serving := backend.Record{Owner: "me", State: backend.StateServing}
	var late sync.WaitGroup
	b.SetHook(func(_ context.Context, call fake.Call, do func() error) error {
		equal(t, fake.Call{Op: fake.OpUpdatePod, Name: "a", Record: serving}, call)
		late.Go(func() { equal(t, nil, do()) })
		return io.EOF
	})
	_, err := b.UpdatePod(t.Context(), backend.UpdateRequest{Scope: "s", Name: "a", If: backend.Condition{Owner: "me"}, Record: serving})
	equal(t, true, errors.Is(err, io.EOF))
	late.Wait()
	equal(t, serving, b.Statuses()[0].Record)
}

func TestAServingPodClosesItsConnectionsWhenItEnds(t *testing.T) {
	for name, end := range map[string]func(*fake.Backend){
		"crashed": func(b *fake.Backend) { b.SetPhase("a", backend.Failed, "killed") },
		"removed": func(b *fake.Backend) { b.Remove("a") },
	} {
		t.Run(name, func(t *testing.T) {
			b := fake.New()
			b.Serve(func(p backend.Pod) http.Handler {
				return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					w.Header().Set("Pod", p.Name+" "+p.Address)
					w.(http.Flusher).Flush()
					<-r.Context().Done()
				})
			})
			create(t, b, "a")
			address := b.Pods()[0].Address
			resp, err := http.Get("http://" + address)
			if err != nil {
				t.Fatal(err)
			}
			defer resp.Body.Close()
			equal(t, "a "+address, resp.Header.Get("Pod"))
			end(b)
			if _, err := io.ReadAll(resp.Body); err == nil {
				t.Error("the response in flight ended cleanly")
			}
			if conn, err := net.Dial("tcp", address); err == nil {
				conn.Close()
				t.Error("the port is still open")
			}
		})
	}
}

func TestFingerprintsGoByDeepValue(t *testing.T) {
	type node struct {
		name string
		next []*node
		f    func()
	}
	templates := func() []any {
		loop := &node{name: "loop"}
		loop.next = []*node{loop}
		self := map[string]any{"a": loop, "b": loop.next}
		self["self"] = self
		wide := &node{} // 2^100 paths
		for range 100 {
			wide = &node{next: []*node{wide, wide}}
		}
		return []any{nil, "", "1", 1, uint(1), 1.5, true, new(1), new(2), (*int)(nil), []string{"a", "b"}, []string{"ab"},
			map[int]int{1: 2, 3: 4}, map[int]int{1: 4, 3: 2}, node{}, node{name: "x"}, node{f: func() {}}, make(chan int), loop, self, wide}
	}
	b, seen, again := fake.New(), map[string]int{}, templates()
	for i, template := range templates() {
		f, err := b.Fingerprint(template)
		equal(t, nil, err)
		if j, ok := seen[f]; ok {
			t.Errorf("templates %d and %d have one fingerprint", j, i)
		}
		seen[f] = i
		if g, _ := b.Fingerprint(again[i]); g != f {
			t.Errorf("two copies of template %d have different fingerprints", i)
		}
	}
}

func TestMemoryReturnsWhenPodsGo(t *testing.T) {
	heap := func() int64 {
		var m runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&m)
		return int64(m.HeapAlloc)
	}
	b, before := fake.New(), heap()
	for i := range 20_000 {
		create(t, b, strconv.Itoa(i))
	}
	full := heap() - before
	for i := range 20_000 {
		b.Remove(strconv.Itoa(i))
	}
	if kept := heap() - before; kept > full/20 {
		t.Errorf("%d of %d bytes are kept", kept, full)
	}
	runtime.KeepAlive(b)
}

func BenchmarkCreateAndRemove(b *testing.B) {
	for _, others := range []int{0, 100_000} {
		b.Run(fmt.Sprint(others, " other pods"), func(b *testing.B) {
			f := fake.New()
			for i := range others {
				create(b, f, strconv.Itoa(i))
			}
			for b.Loop() {
				create(b, f, "a")
				f.Remove("a")
			}
		})
	}
}

func TestAKilledPodKeepsItsCauseAndEndsItsFollowers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fake.New()
		create(t, b, "a")
		b.Print("a", "one\ntwo\n")
		r, err := b.ReadOutput(t.Context(), backend.OutputRequest{Scope: "s", Name: "a", Lines: 1, Follow: true})
		if err != nil {
			t.Fatal(err)
		}
		defer r.Close()
		cause := backend.Cause{Kind: backend.Exited, ExitCode: 3}
		time.AfterFunc(time.Second, func() { b.Print("a", "three\n") })
		time.AfterFunc(time.Minute, func() { b.Kill("a", cause); b.Print("a", "four\n") })
		text, err := io.ReadAll(r)
		equal(t, []any{"two\nthree\n", nil}, []any{string(text), err})
		equal(t, "the runtime exited with code 3", b.Statuses()[0].Reason)
		b.Kill("a", backend.Cause{Kind: backend.OutOfMemory})
		b.Evict("a")
		equal(t, cause, b.Statuses()[0].Cause)
	})
}
