package poolmgr_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"syscall"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
	"github.com/poolmgr/poolmgr/peers"
)

func ExampleNew() {
	ctx := context.Background()
	manager, err := poolmgr.New(ctx, poolmgr.Config{
		Backend: fake.New(),
		Specializer: poolmgr.SpecializerFunc(func(_ context.Context, _ backend.Pod, fn poolmgr.Function) error {
			fmt.Println("loading", fn.Name)
			return nil
		}),
		Environments: []poolmgr.Environment{{Name: "python", Eager: true}},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer manager.Close(ctx)

	for range 2 {
		lease, err := manager.Acquire(ctx, poolmgr.Function{Name: "hello", Environment: "python"})
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println("serving")
		lease.Release()
	}
	// Output:
	// loading hello
	// serving
	// serving
}

// exampleManager has the environment "python". Its leases must be released before stop is called.
func exampleManager(load poolmgr.SpecializerFunc) (manager poolmgr.Manager, stop func()) {
	manager, err := poolmgr.New(context.Background(), poolmgr.Config{
		Backend: fake.New(), Specializer: load, Environments: []poolmgr.Environment{{Name: "python"}},
		MaxFunctionTimeout: time.Millisecond,
	})
	if err != nil {
		log.Fatal(err)
	}
	return manager, func() { _ = manager.Close(context.Background()) }
}

func ExampleManager_acquire() {
	manager, stop := exampleManager(loadNothing)
	defer stop()
	send := func(context.Context, string) error { return syscall.ECONNREFUSED }

	handle := func(ctx context.Context, fn poolmgr.Function) error {
		lease, err := manager.Acquire(ctx, fn)
		if err != nil {
			return err
		}
		defer lease.Release() // does nothing after Discard

		err = send(ctx, lease.Address())
		if errors.Is(err, syscall.ECONNREFUSED) {
			lease.Discard() // the next Acquire gets another pod
		}
		return err
	}

	fmt.Println(handle(context.Background(), poolmgr.Function{Name: "hello", Environment: "python"}))
	fmt.Println(handle(context.Background(), poolmgr.Function{Name: "hello", Environment: "ruby"}))
	// Output:
	// connection refused
	// poolmgr: function "hello" version "" in environment "ruby": unknown environment
}

func ExampleManager_lookup() {
	manager, stop := exampleManager(loadNothing)
	defer stop()
	fn := poolmgr.Function{Name: "hello", Environment: "python"}

	address, err := manager.Lookup(context.Background(), fn)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(manager.Touch(fn, address))
	manager.Evict("hello")
	fmt.Println(manager.Touch(fn, address))
	// Output:
	// true
	// false
}

func ExampleManager_setEnvironment() {
	manager, stop := exampleManager(loadNothing)
	defer stop()

	err := manager.SetEnvironment(poolmgr.Environment{Name: "python", MinWarm: 5, MaxWarm: 50, Eager: true})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(manager.Stats().Environments[0].TargetWarm)
	// Output: 5
}

func ExampleManager_setMinPods() {
	loaded := make(chan string)
	manager, stop := exampleManager(func(_ context.Context, _ backend.Pod, fn poolmgr.Function) error {
		loaded <- fn.Name
		return nil
	})
	defer stop()

	if err := manager.SetMinPods(poolmgr.Function{Name: "checkout", Environment: "python"}, 1); err != nil {
		log.Fatal(err)
	}
	fmt.Println(<-loaded, "is loading, with no request yet")
	// Output: checkout is loading, with no request yet
}

func ExampleFunction_stateful() {
	manager, stop := exampleManager(loadNothing)
	defer stop()
	ctx := context.Background()

	session := poolmgr.Function{Name: "user-42", Environment: "python", Mode: poolmgr.Stateful, IdleTimeout: time.Hour}
	lease, err := manager.Acquire(ctx, session) // opens the session
	if err != nil {
		log.Fatal(err)
	}
	lease.Release()
	manager.Evict("user-42")

	session.ExistingOnly = true // from now on, that pod or none
	if _, err := manager.Acquire(ctx, session); errors.Is(err, poolmgr.ErrNoPod) {
		fmt.Println("the session is over")
	}
	// Output: the session is over
}

func ExampleSpecializerFunc() {
	tries := 0
	post := func(context.Context, string, string) error {
		if tries++; tries < 3 {
			return syscall.ECONNREFUSED
		}
		return nil
	}

	load := poolmgr.SpecializerFunc(func(ctx context.Context, pod backend.Pod, fn poolmgr.Function) error {
		err := post(ctx, pod.DirectAddress, fn.Name)
		switch {
		case errors.Is(err, syscall.ECONNREFUSED): // surely untouched: the same pod again
			return fmt.Errorf("%w: %w", poolmgr.ErrNotStarted, err)
		case errors.Is(err, syscall.ECONNRESET): // suspect: another pod
			return fmt.Errorf("%w: %w", poolmgr.ErrBadPod, err)
		}
		return err // nil, or the function's fault
	})

	manager, stop := exampleManager(load)
	defer stop()
	lease, err := manager.Acquire(context.Background(), poolmgr.Function{Name: "hello", Environment: "python"})
	if err != nil {
		log.Fatal(err)
	}
	lease.Release()
	fmt.Println("loaded at try", tries)
	// Output: loaded at try 3
}

// Replicas that set Peers act as one Manager.
func ExampleConfig_replicas() {
	ctx, config := context.Background(), poolmgr.Config{
		Backend:      fake.New(),
		Specializer:  poolmgr.SpecializerFunc(func(context.Context, backend.Pod, poolmgr.Function) error { return nil }),
		Environments: []poolmgr.Environment{{Name: "python"}},
	}
	var err error
	config.Peers, err = peers.New(peers.Config{Listen: ":8082"})
	if err != nil {
		log.Fatal(err)
	}
	manager, err := poolmgr.New(ctx, config)
	if err != nil {
		log.Fatal(err)
	}
	defer manager.Close(ctx)

	if err := manager.EvictAndWait(ctx, poolmgr.Selector{Name: "user-42"}); err != nil {
		log.Fatal(err) // it goes on without the caller
	}
	functions, err := manager.List(ctx, poolmgr.Selector{})
	if err != nil {
		log.Fatal(err)
	}
	for _, fn := range functions {
		fmt.Println(fn.Name, "has", len(fn.Pods), "pods on", fn.Home)
	}
}

func ExampleQuota() {
	ctx := context.Background()
	config := poolmgr.Config{
		Backend:      fake.New(),
		Specializer:  poolmgr.SpecializerFunc(func(context.Context, backend.Pod, poolmgr.Function) error { return nil }),
		Environments: []poolmgr.Environment{{Name: "python"}},
	}
	config.Quota = func(ctx context.Context, tenant string) (poolmgr.Quota, error) {
		return poolmgr.Quota{MaxPods: 10, MaxWaiters: 100, FailFast: true}, nil // or look it up
	}
	manager, err := poolmgr.New(ctx, config)
	if err != nil {
		log.Fatal(err)
	}
	defer manager.Close(ctx)
	for i := range 10 {
		if err := manager.Load(ctx, poolmgr.Function{Tenant: "acme", Name: fmt.Sprint(i), Environment: "python", Mode: poolmgr.Stateful}); err != nil {
			log.Fatal(err)
		}
	}

	session := poolmgr.Function{Tenant: "acme", Name: "notebook", Environment: "python", Mode: poolmgr.Stateful, MaxLife: 8 * time.Hour}
	if err := manager.Load(ctx, session); errors.Is(err, poolmgr.ErrQuota) {
		fmt.Println("close a session first")
	}
	// Output: close a session first
}

func ExampleEndError() {
	var err error = &poolmgr.EndError{Cause: backend.Cause{Kind: backend.OutOfMemory}, Output: "reading the data"} // as from Lease.Err
	if end, ok := errors.AsType[*poolmgr.EndError](err); ok && end.Cause.Kind == backend.OutOfMemory {
		fmt.Println("the session ran out of memory:", end.Output)
	}
	// Output: the session ran out of memory: reading the data
}
