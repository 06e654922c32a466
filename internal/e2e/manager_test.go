//go:build unix

package e2e_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/client-go/rest"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/e2e"
	"github.com/poolmgr/poolmgr/kube"
	"github.com/poolmgr/poolmgr/loader"
)

func TestAColdStartWaitsForOneWriteAndNothingElse(t *testing.T) {
	ns := parallel(t)
	var holding atomic.Bool
	var passed atomic.Int32
	release := make(chan struct{})
	h := newHost(t, poolmgr.Config{Environments: pool(tiny(), 1), Backend: tappedBackend(t, ns, func(r *http.Request) error {
		if holding.Load() && !strings.Contains(r.URL.Path, "/leases") && (r.Method != http.MethodPatch || passed.Add(1) > 1) {
			<-release
		}
		return nil
	})})
	defer close(release)
	waitWarm(t, h, 1)
	holding.Store(true)
	pod, _ := findPod(ns, h.call("f").Name)
	if got := pod.Labels["poolmgr.dev/function"]; got != "f" {
		t.Errorf("the pod served before it was marked: its function label is %q", got)
	}
}

func TestACallerGetsTheWarmPodThatIsLeftWhenTheOthersWereJustDeleted(t *testing.T) {
	ns := parallel(t)
	h := newHost(t, poolmgr.Config{Backend: newBackend(t, ns, false), Environments: pool(tiny(), 3)})
	for round := range 3 {
		waitWarm(t, h, 3)
		warm := living(ns, "poolmgr.dev/state=warm")
		spared := warm[round]
		for _, name := range slices.Delete(warm, round, round+1) {
			must(t, ns.Do(http.MethodDelete, "pods/"+name, nil, nil))
		}
		if got := h.call(fmt.Sprint("f", round)); got.Name != spared {
			t.Errorf("the caller got pod %s, want %s", got, spared)
		}
	}
}

func TestAServingPodThatIsTakenAwayIsReplaced(t *testing.T) {
	bothWays(t, func(t *testing.T, ns *e2e.Namespace, services bool) {
		h := newHost(t, poolmgr.Config{Backend: newBackend(t, ns, services), Environments: pool(tiny(), 1)})
		evict := func(ns *e2e.Namespace, name string) error { return tryEvict(ns, name) }
		for _, takeAway := range []func(*e2e.Namespace, string) error{forceDelete, evict} {
			old := h.call("f")
			must(t, takeAway(ns, old.Name))
			if reason := h.waitRemoved(old.Name); reason != poolmgr.ReasonLost {
				t.Errorf("the pod was removed as %s, want lost", reason)
			}
			if h.call("f").Name == old.Name {
				t.Errorf("pod %s is still in use", old)
			}
			waitGone(t, ns, old.Name)
		}
	})
}

func TestARuntimeThatIsKilledForMemoryIsForgottenThoughItsSidecarLives(t *testing.T) {
	ns := parallel(t)
	template := tiny()
	template.Pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("32Mi")}
	h := newHost(t, poolmgr.Config{Backend: newBackend(t, ns, false), Environments: pool(kube.WithLoader(template, e2e.LoaderImage), 1)})
	lease, err := h.Acquire(patient(t), function("f"))
	must(t, err)
	defer lease.Release()
	if _, err := e2e.Get(lease.Address(), "/?eat=200"); err == nil {
		t.Fatal("the runtime outgrew its limit and lived")
	}
	e2e.Wait(t, "the lease to hear of it", func() bool { return lease.Err() != nil })
	// The container runtime can miss the kernel's notice, and then has only the exit code.
	if err := lease.Err(); !errors.Is(err, poolmgr.ErrPodLost) || !strings.Contains(err.Error(), "container runtime ended with exit code 137") {
		t.Errorf("the lease's error is %v, want the container and its end", err)
	}
	t.Log(lease.Err())
	lease.Release()
	if h.call("f").Name == lease.Pod().Name {
		t.Error("the dead pod is still in use")
	}
	waitGone(t, ns, lease.Pod().Name)
}

func wantCannotStart(t *testing.T, h *host, cause string) {
	t.Helper()
	began := time.Now()
	if _, err := h.try(function("f")); !errors.Is(err, poolmgr.ErrCannotStart) || !strings.Contains(err.Error(), cause) {
		t.Fatalf("got %v, want ErrCannotStart with %q", err, cause)
	}
	t.Logf("the caller heard after %v", time.Since(began).Round(time.Millisecond))
}

// wantFewCreates keeps callers coming for a while, and counts the creates since the test began.
func wantFewCreates(t *testing.T, ns *e2e.Namespace, h *host, cause string) {
	t.Helper()
	for began := time.Now(); time.Since(began) < 4*time.Second; time.Sleep(50 * time.Millisecond) {
		if _, err := h.try(function("f")); err == nil || !strings.Contains(err.Error(), cause) {
			t.Fatalf("a later caller got %v, want %q", err, cause)
		}
	}
	if n := tally(ns.Requests())["create pods"]; n == 0 || n > 15 {
		t.Errorf("a pool of 1 made %d creates, want a few", n)
	}
}

func TestCallersHearWhyATemplateCannotStartAndFixingItRecovers(t *testing.T) {
	e2e.Need(t, "POOLMGR_E2E_KUBECONFIG")
	t.Parallel()
	missing := tiny()
	missing.Pod.Spec.Containers[0].Image = "localhost/missing:1"
	for cause, template := range map[string]kube.Template{"localhost/missing:1": missing, "exit code 7": tiny("-exit=7")} {
		t.Run(cause, func(t *testing.T) {
			ns := parallel(t)
			h := newHost(t, poolmgr.Config{Backend: newBackend(t, ns, false), Environments: pool(template, 1)})
			wantCannotStart(t, h, cause)
			wantFewCreates(t, ns, h, cause)
			must(t, h.SetEnvironment(pool(tiny(), 1)[0]))
			h.call("f")
		})
	}
}

func TestCallersHearWhyCreatesAreRefusedAndThePoolFillsOnceTheyAreNot(t *testing.T) {
	e2e.Need(t, "POOLMGR_E2E_KUBECONFIG")
	t.Parallel()
	for cause, rule := range map[string]struct {
		impose func(*testing.T, *e2e.Namespace)
		lift   func(*e2e.Namespace)
	}{
		"exceeded quota": {
			func(t *testing.T, ns *e2e.Namespace) { setQuota(t, ns, "pods", 0) },
			func(ns *e2e.Namespace) { ns.Kubectl("delete", "quota", "quota") },
		},
		"violates PodSecurity": {
			func(t *testing.T, ns *e2e.Namespace) { restrict(t, ns) },
			func(ns *e2e.Namespace) { ns.Kubectl("label", "namespace", ns.Name, podSecurity+"-") },
		},
	} {
		t.Run(cause, func(t *testing.T) {
			ns := parallel(t)
			rule.impose(t, ns)
			h := newHost(t, poolmgr.Config{Backend: newBackend(t, ns, false), Environments: pool(tiny(), 1)})
			wantCannotStart(t, h, cause)
			wantFewCreates(t, ns, h, cause)
			rule.lift(ns)
			waitWarm(t, h, 1)
			h.call("f")
		})
	}
}

func TestUnderAFullQuotaPodsThatNobodyUsesMakeRoomForAnotherEnvironment(t *testing.T) {
	e2e.Need(t, "POOLMGR_E2E_KUBECONFIG")
	t.Parallel()
	missing := tiny()
	missing.Pod.Spec.Containers[0].Image = "localhost/missing:1"
	for name, unused := range map[string]kube.Template{"warm": tiny(), "blocked": missing} {
		t.Run(name, func(t *testing.T) {
			ns := parallel(t)
			setQuota(t, ns, "pods", 3)
			h := newHost(t, poolmgr.Config{Backend: newBackend(t, ns, false), Environments: []poolmgr.Environment{
				{Name: "a-unused", Template: unused, Eager: true}, {Name: "tiny", Template: tiny(), MinWarm: -1, MaxWarm: -1},
			}})
			e2e.Wait(t, "the quota to fill", func() bool {
				env := h.Stats().Environments[0]
				return len(living(ns)) == 3 && (env.Pods.Warm == 3 || env.LastError != "")
			})
			h.call("f")
		})
	}
}

const podSecurity = "pod-security.kubernetes.io/enforce"

// restrict returns once the namespace admits only pods of the "restricted" level.
func restrict(t *testing.T, ns *e2e.Namespace) {
	ns.Kubectl("label", "namespace", ns.Name, podSecurity+"=restricted")
	e2e.Wait(t, "the level to be enforced", func() bool {
		out, _ := ns.TryKubectl("", "run", "probe", "--image", e2e.TinyImage, "--dry-run=server")
		return strings.Contains(out, "violates PodSecurity")
	})
}

func TestBehindAServiceACallerHearsThatTheRuntimeNeverListens(t *testing.T) {
	ns := parallel(t)
	h := newHost(t, poolmgr.Config{Backend: newBackend(t, ns, true), Environments: pool(tiny("-listen-after=1h"), -1)})
	wantCannotStart(t, h, "does not accept connections on port 8888")
}

func TestBehindAServiceAColdStartFromAnEmptyPoolConnectsAtTheFirstTry(t *testing.T) {
	ns := parallel(t)
	h := newHost(t, poolmgr.Config{Backend: newBackend(t, ns, true), Environments: pool(tiny(), -1)})
	var wg sync.WaitGroup
	for i := range 4 {
		wg.Go(func() {
			if _, err := h.try(function(fmt.Sprint("f", i))); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
}

func TestAwkwardNamesGetPodsOfTheirOwnThatKubectlTellsApart(t *testing.T) {
	ns := parallel(t)
	long := strings.Repeat("n", 252)
	env := poolmgr.Environment{Name: "Python 3/環境" + long, Template: tiny(), MinWarm: -1, MaxWarm: -1}
	h := newHost(t, poolmgr.Config{Backend: newBackend(t, ns, true), Environments: []poolmgr.Environment{env}, Scope: strings.Repeat("s", 63)})
	names := []string{long + "a", long + "b", "team/resize", "Resize", "resize", "関数"}
	var wg sync.WaitGroup
	for _, name := range names {
		wg.Go(func() {
			if _, err := h.try(poolmgr.Function{Name: name, Version: name, Environment: env.Name}); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	var exact []string
	labels := map[string]bool{}
	for _, pod := range ns.Pods() {
		exact = append(exact, pod.Annotations["poolmgr.dev/function"])
		labels[pod.Labels["poolmgr.dev/function"]] = true
	}
	if diff := cmp.Diff(slices.Sorted(slices.Values(names)), slices.Sorted(slices.Values(exact))); diff != "" || len(labels) != len(names) {
		t.Errorf("the labels are %v, and the annotations (-want +got):\n%s", labels, diff)
	}
	table := ns.Kubectl(strings.Fields("kubectl get pods -L poolmgr.dev/state,poolmgr.dev/function,poolmgr.dev/version")[1:]...)
	if !strings.Contains(table, " Resize ") || !strings.Contains(table, " team-resize-") {
		t.Errorf("kubectl does not show the functions:\n%s", table)
	}

	own := tiny()
	own.Pod.Labels = map[string]string{"poolmgr.dev/instance": "mine"}
	if err := h.SetEnvironment(poolmgr.Environment{Name: "own", Template: own}); !errors.Is(err, poolmgr.ErrInvalid) || !strings.Contains(err.Error(), "poolmgr.dev/instance") {
		t.Errorf("a template with the library's label gave %v, want ErrInvalid that names it", err)
	}
}

func TestARestrictedRuntimeOfAnotherUserThanTheSidecarGetsItsCodeAndSecrets(t *testing.T) {
	const code = `import os
def main(request):
    open("/userfunc/state", "w").write("x")
    return f"{os.getuid()} {open('/secrets/key').read()} {open('/configs/a/b').read()} {'POOLMGR_TOKEN' in os.environ}"
`
	ns := parallel(t)
	restrict(t, ns)
	template := tiny()
	runtime := &template.Pod.Spec.Containers[0]
	runtime.Image = e2e.PythonImage
	runtime.SecurityContext = &corev1.SecurityContext{
		RunAsUser: new(int64(1234)), RunAsGroup: new(int64(1234)), RunAsNonRoot: new(true), AllowPrivilegeEscalation: new(false),
		Capabilities:   &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
		SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
	}
	specializer, err := loader.New(loader.Config{Source: func(context.Context, poolmgr.Function) (loader.Code, error) {
		return loader.Code{Bytes: []byte(code), Secrets: map[string][]byte{"key": []byte("sesame")}, Configs: map[string][]byte{"a/b": []byte("blue")}}, nil
	}})
	must(t, err)
	h := newHost(t, poolmgr.Config{Backend: newBackend(t, ns, false), Specializer: specializer, Environments: pool(kube.WithLoader(template, e2e.LoaderImage), -1)})
	lease, err := h.Acquire(patient(t), function("f"))
	must(t, err)
	defer lease.Release()
	if got, err := e2e.Get(lease.Address(), "/"); got != "1234 sesame blue False" {
		t.Errorf("the function answered %q, %v", got, err)
	}
	if stored := ns.Kubectl("get", "pods,leases,events", "--output=json"); strings.Contains(stored, "sesame") || !strings.Contains(stored, lease.Pod().Name) {
		t.Errorf("want the pod and not its secret in:\n%s", stored)
	}
}

func TestAMissingPermissionIsNamedAtTheStartAndTheListedOnesAreEnough(t *testing.T) {
	ns := parallel(t)
	grant := func(name, verbs, resources string) {
		ns.Kubectl("create", "role", name, "--verb", verbs, "--resource", resources)
		ns.Kubectl("create", "rolebinding", name, "--role", name, "--serviceaccount", ns.Name+":default")
		e2e.Wait(t, "the role to be in force", func() bool {
			_, err := ns.TryKubectl("", "auth", "can-i", strings.Split(verbs, ",")[0], strings.Split(resources, ",")[0], "--as", "system:serviceaccount:"+ns.Name+":default")
			return err == nil
		})
	}
	grant("most", "create,get,list,watch,delete", "pods,leases")
	grant("services", "get", "services")
	config := rest.AnonymousClientConfig(ns.REST)
	config.BearerToken = strings.TrimSpace(ns.Kubectl("create", "token", "default"))
	b, err := kube.New(kube.Config{REST: config, Namespace: ns.Name, Services: true})
	must(t, err)
	cfg := poolmgr.Config{Backend: b, Specializer: byName, Environments: pool(tiny(), 1)}

	_, err = poolmgr.New(patient(t), cfg)
	if want := ": patch pods, patch leases.coordination.k8s.io, create services"; !errors.Is(err, backend.ErrRefused) || !strings.HasSuffix(err.Error(), want) {
		t.Fatalf("got %v, want ErrRefused that ends in %q", err, want)
	}
	ns.WaitEmpty()

	grant("patch", "patch", "pods,leases")
	grant("more-services", "create", "services")
	h := newHost(t, cfg)
	h.call("f")
	must(t, h.Close(patient(t)))
	ns.WaitEmpty()
}

func TestAnIdleInstanceWithAHundredEnvironmentsOnlyRenewsItsHeartbeat(t *testing.T) {
	const interval, idle = 2 * time.Second, 7 * time.Second
	ns := parallel(t)
	var environments []poolmgr.Environment
	for i := range 100 {
		environments = append(environments, poolmgr.Environment{Name: fmt.Sprint("env", i), Template: tiny(), MinWarm: 1, Eager: i < 3})
	}
	h := newHost(t, poolmgr.Config{
		Backend: newBackend(t, ns, true), Environments: environments, HeartbeatTimeout: 3 * interval, ReapInterval: 200 * time.Millisecond,
	})
	waitWarm(t, h, 3)
	began := time.Now()
	if n := tally(ns.Requests()); n["watch pods"] != 1 || n["watch leases"] != 1 {
		t.Errorf("the start made %v, want one watch of pods and one of leases", n)
	}
	time.Sleep(idle)
	requests := ns.Requests()
	if others := tally(requests); len(others) > 0 {
		t.Errorf("the idle instance made %v", others)
	}
	if most := int(time.Since(began)/interval) + 1; len(requests) == 0 || len(requests) > most {
		t.Errorf("the heartbeat took %d requests, want 1 to %d", len(requests), most)
	}
}

func TestCloseLeavesNoGoroutineOrConnection(t *testing.T) {
	ns := parallel(t)
	// A goroutine inherits its starter's labels, which tells this test's from the others'.
	pprof.Do(t.Context(), pprof.Labels("namespace", ns.Name), func(context.Context) {
		h := newHost(t, poolmgr.Config{Backend: newBackend(t, ns, true), Environments: pool(tiny(), 1)})
		h.call("f")
		must(t, h.Close(patient(t)))
	})
	// An idle connection would last 90 s. One that was closed needs a moment to be scheduled.
	began := time.Now()
	e2e.Wait(t, "the goroutines to end", func() bool {
		var profile strings.Builder
		must(t, pprof.Lookup("goroutine").WriteTo(&profile, 1))
		left := slices.DeleteFunc(strings.Split(profile.String(), "\n\n"), func(stack string) bool { return !strings.Contains(stack, ns.Name) })
		if len(left) > 0 && time.Since(began) > 10*time.Second {
			t.Fatalf("left behind:\n%s", strings.Join(left, "\n\n"))
		}
		return len(left) == 0
	})
}
