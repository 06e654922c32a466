package poolmgr

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/poolmgr/poolmgr/backend"
)

// A fate is what a lease can learn of its pod.
type fate struct {
	info  backend.Pod // fixed once it has been ready
	err   error       // why it is lost, or nil
	alarm atomic.Pointer[alarm]
}

// An alarm tells some leases that their pod is no good to them.
type alarm struct {
	once sync.Once
	done chan struct{} // closed when err is set
	err  error
}

// rung makes the channel when it is first wanted, which for most pods is at their end.
func (a *alarm) rung() chan struct{} {
	a.once.Do(func() { a.done = make(chan struct{}) })
	return a.done
}

// arm gives the leases that are to come a new alarm, and returns the old one.
func (f *fate) arm() *alarm { return f.alarm.Swap(new(alarm)) }

func (a *alarm) ring(err error) {
	a.err = err
	close(a.rung())
}

// leaseError is the error of the leases on a pod that is gone.
func leaseError(end *EndError) error { return fmt.Errorf("%w: %w", ErrPodLost, end) }

// fail tells the holders of the pod's leases that it is gone.
func (f *fate) fail(err error) {
	if f.err == nil {
		f.err = err
		f.alarm.Load().ring(err)
	}
}

// interrupt is fail for the present leases alone, since the pod may come back.
func (f *fate) interrupt(err error) {
	if f.err == nil {
		f.arm().ring(err)
	}
}
