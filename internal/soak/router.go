package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"syscall"
	"time"
)

// A router is a process that runs host.
type router struct {
	name, url string
	process   *os.Process

	exited  chan struct{}
	exitErr error // set before exited is closed

	// inService ends when a load balancer would stop sending it new requests.
	inService context.Context
	takeOut   context.CancelFunc
}

var address = regexp.MustCompile(`serving at (\S+)\n`)

func (s *soak) startRouter(ctx context.Context, handover bool) (*router, error) {
	r := &router{name: fmt.Sprint("router-", len(s.all)+1), exited: make(chan struct{})}
	output, err := os.Create(filepath.Join(s.dir, r.name+".log"))
	if err != nil {
		return nil, err
	}
	defer output.Close()
	cmd := exec.Command(os.Args[0], "-host="+s.cluster.namespace, fmt.Sprint("-handover=", handover))
	cmd.Stdout, cmd.Stderr = output, output
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	r.process = cmd.Process
	r.inService, r.takeOut = context.WithCancel(ctx)
	s.all = append(s.all, r)
	go func() {
		r.exitErr = cmd.Wait()
		close(r.exited)
	}()
	log.Printf("%s starts, with handover=%v", r.name, handover)
	return r, await(ctx, r.name+" to start", func() error {
		text, _ := os.ReadFile(output.Name())
		match := address.FindSubmatch(text)
		if match == nil {
			return fmt.Errorf("its output is %q", text)
		}
		r.url = string(match[1])
		return nil
	})
}

// awaitPeers waits until the routers act as one: each has its share of the 64 shards.
func (s *soak) awaitPeers(ctx context.Context) error {
	return await(ctx, "the routers to act as one", func() error {
		for _, r := range s.serving {
			stats, err := r.stats(ctx)
			if err != nil {
				return err
			}
			if stats.Shards != 21 && stats.Shards != 22 {
				return fmt.Errorf("%s has %d shards, and the peers %+v", r.name, stats.Shards, stats.Peers)
			}
		}
		return nil
	})
}

// stop ends the router as a rolling update does. Its requests in flight must succeed.
func (r *router) stop() error {
	r.takeOut()
	err := r.process.Signal(syscall.SIGTERM)
	select {
	case <-r.exited:
		err = errors.Join(err, r.exitErr)
	case <-time.After(time.Minute):
		err = errors.New("it is still running")
	}
	if err != nil {
		return fmt.Errorf("%s did not stop cleanly: %w", r.name, err)
	}
	return nil
}

// kill ends the router at once, unless it has ended already.
func (s *soak) kill(r *router) {
	r.takeOut()
	at := time.Now()
	if r.process.Kill() == nil {
		<-r.exited
		s.ledger.addFault(fault{kind: routerKilled, router: r.name, from: at, to: time.Now()})
	}
}

func (r *router) stats(ctx context.Context) (stats status, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, r.url+"/status", nil)
	if err != nil {
		return stats, err
	}
	res, err := client.Do(req)
	if err != nil {
		return stats, err
	}
	defer res.Body.Close()
	return stats, json.NewDecoder(res.Body).Decode(&stats)
}
