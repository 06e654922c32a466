package bench

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/poolmgr/poolmgr"
)

// startingHeap starts a host beside the crowd's pods, in a process of its own, and returns its heap
// in megabytes: at the peak, and at rest afterwards.
func (c *crowd) startingHeap() (peak, atRest float64) {
	c.rest()
	self, err := os.Executable()
	check(c.B, err)
	cmd := exec.CommandContext(c.Context(), self)
	cmd.Env, cmd.Stderr = append(os.Environ(), "HOST_NAMESPACE="+c.ns.Name, "HOST_TOKEN="+c.token), os.Stderr
	output, err := cmd.Output()
	check(c.B, err)
	var id string
	_, err = fmt.Sscan(string(output), &id, &peak, &atRest)
	check(c.B, err)
	c.instances = append(c.instances, id)
	fmt.Printf("a starting host's heap: %.1f MB at its peak, %.1f MB at rest\n", peak/1e6, atRest/1e6)
	return peak / 1e6, atRest / 1e6
}

// beStartingHost is that process.
func beStartingHost(namespace string) error {
	admin, err := clientcmd.BuildConfigFromFlags("", os.Getenv("POOLMGR_E2E_KUBECONFIG"))
	if err != nil {
		return err
	}
	b, err := connect(admin, namespace, os.Getenv("HOST_TOKEN"))
	if err != nil {
		return err
	}
	debug.SetGCPercent(10) // the live heap is known only as of the last collection
	started, peak := make(chan struct{}), make(chan uint64)
	go func() {
		live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
		for most := uint64(0); ; {
			metrics.Read(live)
			most = max(most, live[0].Value.Uint64())
			select {
			case <-started:
				peak <- most
				return
			case <-time.After(time.Millisecond):
			}
		}
	}()
	m, err := startEmpty(context.Background(), poolmgr.Config{Backend: b})
	if err != nil {
		return err
	}
	close(started)
	fmt.Println(m.Stats().Instance, <-peak, heap())
	return m.Close(context.Background())
}
