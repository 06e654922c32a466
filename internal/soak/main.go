// Command soak runs three replicas of a router under steady load, with tenants, sessions and reserved
// pods, on three nodes of hack/cluster. Meanwhile it deletes pods, kills and freezes the cluster's
// parts, kills, stalls and rolls the routers, and drains, cuts off and powers off nodes. It exits with 1
// if an answer breaks a rule in answers.go, if a request fails without one of the causes in ledger.go,
// if a router's heap or goroutines grow, or if a pod, Service or heartbeat is left at the end. Start
// it with hack/soak.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"
)

// A soak is one run. Only the main goroutine changes it.
type soak struct {
	dir     string
	random  *rand.Rand
	cluster *cluster
	ledger  *ledger
	vitals  []vitals // of the first router, after each fault

	serving [3]*router // the first runs throughout
	all     []*router
	clients sync.WaitGroup
}

func main() {
	duration := flag.Duration("duration", 10*time.Minute, "how long to make faults; each kind happens at least once")
	seed := flag.Uint64("seed", 1, "decides the order of the faults")
	namespace := flag.String("host", "", "be one of the routers, in this namespace")
	handover := flag.Bool("handover", false, "that router's Config.Handover")
	script := flag.String("cluster", "", "the path of hack/cluster")
	flag.Parse()
	log.SetFlags(log.Ltime | log.Lmicroseconds)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if *namespace != "" {
		if err := host(ctx, *namespace, *handover); err != nil {
			log.Fatal(err)
		}
		return
	}
	if *script == "" {
		log.Fatal("-cluster is required; use hack/soak")
	}

	dir, err := os.MkdirTemp("", "poolmgr-soak-")
	if err != nil {
		log.Fatal(err)
	}
	log.Printf("soaking for %v with seed %d; the routers' logs are in %s", *duration, *seed, dir)
	s := &soak{dir: dir, ledger: newLedger(), random: rand.New(rand.NewPCG(*seed, 0))}
	err = s.run(ctx, *script, *duration)
	if err = errors.Join(err, s.ledger.audit(os.Stdout), checkFlat(os.Stdout, s.vitals)); err != nil {
		log.Fatalf("FAILED with seed %d, logs in %s:\n%v", *seed, dir, err)
	}
	os.RemoveAll(dir)
	log.Print("passed: no wrong answer, every failure accounted for, no growth, nothing left")
}

func (s *soak) run(ctx context.Context, script string, duration time.Duration) (err error) {
	if s.cluster, err = openCluster(ctx, script); err != nil {
		return err
	}
	defer s.cluster.close()
	defer func() {
		for _, r := range s.all {
			s.kill(r)
		}
		s.clients.Wait()
	}()

	for i := range s.serving {
		if err := s.replace(ctx, i, true); err != nil {
			return err
		}
	}
	if err := s.awaitPeers(ctx); err != nil {
		return err
	}
	if err := s.settle(ctx, isSteady); err != nil {
		return err
	}
	if err := s.makeFaults(ctx, time.Now().Add(duration)); err != nil {
		return err
	}
	if err := s.awaitPeers(ctx); err != nil {
		return err
	}
	return s.windDown(ctx)
}

// windDown ends with a router that has no -handover, so that nothing is left for a successor.
func (s *soak) windDown(ctx context.Context) error {
	log.Print("winding down")
	last, err := s.startRouter(ctx, false)
	if err != nil {
		return err
	}
	for _, r := range s.serving {
		if err := r.stop(); err != nil {
			return err
		}
	}
	err = await(ctx, "the last router to clean up after the others", func() error {
		stats, err := last.stats(ctx)
		if err != nil {
			return err
		}
		return s.cluster.expectNothing(ctx, stats.Instance)
	})
	if err != nil {
		return err
	}
	if err := last.stop(); err != nil {
		return err
	}
	return await(ctx, "the namespace to empty", func() error { return s.cluster.expectNothing(ctx, "") })
}

// await calls check until it returns nil, for at most a minute and a half.
func await(ctx context.Context, what string, check func() error) error {
	for deadline := time.Now().Add(90 * time.Second); ; pause(ctx, 200*time.Millisecond) {
		err := check()
		if err == nil {
			return nil
		}
		if ctx.Err() != nil || time.Now().After(deadline) {
			return fmt.Errorf("gave up waiting for %s: %w", what, err)
		}
	}
}

func pause(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
