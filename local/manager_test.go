//go:build linux || darwin

package local

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/peers"
)

var hello = poolmgr.Function{Name: "hello", Environment: "env"}

func managerConfig(dir string, template Template) poolmgr.Config {
	return poolmgr.Config{
		Backend:      must(New(Config{Dir: dir})),
		Specializer:  poolmgr.SpecializerFunc(func(context.Context, backend.Pod, poolmgr.Function) error { return nil }),
		Environments: []poolmgr.Environment{{Name: "env", Template: template, MinWarm: 1}},
	}
}

func init() {
	// It serves hello, and prints a line once it has done so or, with a second argument, handed it over.
	roles["manager"] = func(args []string) {
		ctx, cfg := context.Background(), managerConfig(args[0], role("runtime"))
		cfg.Handover, cfg.HeartbeatTimeout, cfg.MaxFunctionTimeout = len(args) > 1, time.Second, 100*time.Millisecond
		m := must(poolmgr.New(ctx, cfg))
		must(m.Acquire(ctx, hello)).Release()
		if cfg.Handover {
			check(m.Close(ctx))
		}
		fmt.Println()
		time.Sleep(time.Minute)
	}
}

// podsIn returns the process group of each pod in a state folder.
func podsIn(dir string) map[string]int {
	groups := map[string]int{}
	for _, p := range must(filepath.Glob(dir + "/v1/*/pods/*")) {
		groups[podDir(p).name()], _ = podDir(p).process()
	}
	return groups
}

func TestAManagerCleansUpAfterAKilledOne(t *testing.T) {
	t.Parallel()
	dir := stateDir(t)
	startOtherHost(t, "manager", dir).kill()
	left := podsIn(dir)
	if len(left) == 0 {
		t.Fatal("the killed host left no pod")
	}
	m := must(poolmgr.New(t.Context(), managerConfig(dir, role("runtime"))))
	defer m.Close(t.Context())
	eventually(t, "only the new heartbeat is left", func() bool {
		return len(podsIn(dir)) == 0 && len(must(filepath.Glob(dir+"/v1/*/heartbeats/*"))) == 1
	})
	for _, group := range left {
		if group > 0 {
			awaitEnd(t, group)
		}
	}
}

func TestAManagerServesFromThePodThatAnotherProcessHandedOver(t *testing.T) {
	t.Parallel()
	dir := stateDir(t)
	startOtherHost(t, "manager", dir, "handover").kill()
	cfg := managerConfig(dir, role("runtime"))
	cfg.Handover = true
	m := must(poolmgr.New(t.Context(), cfg))
	defer m.Close(t.Context())
	lease := must(m.Acquire(t.Context(), hello))
	defer lease.Release()
	if n := m.Stats().Environments[0].Specializations; n != 0 || describe(lease.Pod()).Dir != lease.Pod().Dir {
		t.Errorf("got %d specializations, want none and an answer from the old pod", n)
	}
}

func TestACallerLearnsWhyACommandCannotStart(t *testing.T) {
	t.Parallel()
	for want, template := range map[string]Template{
		`"no-such-program": executable file not found`: {Command: []string{"no-such-program"}},
		`status 3 after printing "no such module"`:     shell("echo no such module; exit 3"),
	} {
		t.Run(template.Command[0], func(t *testing.T) {
			t.Parallel()
			m := must(poolmgr.New(t.Context(), managerConfig(stateDir(t), template)))
			defer m.Close(t.Context())
			_, err := m.Acquire(t.Context(), hello)
			if wantText(t, err, want); !errors.Is(err, poolmgr.ErrCannotStart) {
				t.Errorf("got %v, want ErrCannotStart", err)
			}
		})
	}
}

func TestReplicasOnOneMachineShareASessionAndPassItOn(t *testing.T) {
	t.Parallel()
	dir, session := stateDir(t), poolmgr.Function{Name: "session", Environment: "env", Mode: poolmgr.Stateful}
	var replicas []poolmgr.Manager
	for range 3 {
		cfg := managerConfig(dir, role("runtime"))
		cfg.Peers = must(peers.New(peers.Config{Listen: "127.0.0.1:0"}))
		replicas = append(replicas, must(poolmgr.New(t.Context(), cfg)))
	}
	pods := map[string]bool{}
	for ; len(replicas) > 0; replicas = replicas[1:] {
		for _, m := range replicas {
			lease := must(m.Acquire(t.Context(), session))
			pods[lease.Pod().Name] = true
			lease.Release()
		}
		check(replicas[0].Close(t.Context()))
	}
	if len(pods) != 1 {
		t.Errorf("the session had the pods %v", pods)
	}
	eventually(t, "no pod is left", func() bool { return len(podsIn(dir)) == 0 })
}
