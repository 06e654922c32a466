package poolmgr

import (
	"errors"
	"time"

	"github.com/poolmgr/poolmgr/backend"
)

// A Lease is one request's hold on a specialized pod. End it with Release or Discard; ending it
// again does nothing. Its methods are safe for concurrent use, and do nothing on a nil Lease.
// Do not copy it.
type Lease struct {
	manager *manager
	pod     *pod      // without Config.Peers
	loan    *borrowed // with it
	alarm   *alarm    // the pod's when the lease began
	began   instant   // zero once it has ended; guarded by the function's lock, or the client's
}

// Address returns the host:port to send the request to.
func (l *Lease) Address() string {
	if l.empty() {
		return ""
	}
	return l.fate().info.Address
}

// Pod returns the pod that the lease is on.
func (l *Lease) Pod() backend.Pod {
	if l.empty() {
		return backend.Pod{}
	}
	return l.fate().info
}

// Release says that the request is over. The pod's idle clock starts now.
func (l *Lease) Release() { l.end(false) }

// Discard says that the request is over and that the pod is bad. The pod gets no new leases, and
// is deleted when its others have ended. If a function's pods keep being discarded within seconds
// of loading, its callers wait longer and longer for the next, up to 10 seconds. Once
// Err wraps [ErrNodeSilent], Discard is Release, so that a guess costs no Stateful pod.
func (l *Lease) Discard() { l.end(!errors.Is(l.Err(), ErrNodeSilent)) }

func (l *Lease) end(discard bool) {
	switch {
	case l.empty():
	case l.loan != nil:
		l.manager.replicas.callers.release(l, discard)
	case discard || !l.pod.function.releaseWarm(l, l.manager.clock()):
		l.manager.release(l, discard)
	}
}

// Linger returns how long after it was sent a request whose caller has left should still hold the
// lease, if the pod has not answered. Most runtimes work on, so to end the lease sooner lets the pod
// run more than its Concurrency. It is [Config.MaxFunctionTimeout] for a function that has such a
// limit, and otherwise zero.
func (l *Lease) Linger() time.Duration {
	if l.empty() || !l.limited() {
		return 0
	}
	return l.manager.cfg.MaxFunctionTimeout
}

func (l *Lease) limited() bool {
	if l.loan != nil {
		return !l.loan.loan.Standing
	}
	f := l.pod.function
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.limits.concurrency != 0
}

// Done returns a channel that is closed when the pod is lost: it failed, it was deleted from
// outside, its node does not answer, its drain ran past MaxFunctionTimeout, or this instance was
// taken for dead. Once the lease has ended, the channel means nothing.
func (l *Lease) Done() <-chan struct{} {
	if l.empty() {
		return nil
	}
	return l.alarm.rung()
}

// Err returns nil until Done is closed, and then an error that wraps [ErrPodLost] and an [EndError].
func (l *Lease) Err() error {
	select {
	case <-l.Done():
		if l.loan != nil {
			return functionError(l.loan.client.key, l.alarm.err)
		}
		return functionError(l.pod.function.key, l.alarm.err)
	default:
		return nil
	}
}

func (l *Lease) empty() bool { return l == nil || l.manager == nil }

func (l *Lease) fate() *fate {
	if l.loan != nil {
		return &l.loan.fate
	}
	return &l.pod.fate
}

// stateful needs the Manager's lock.
func (l *Lease) stateful() bool {
	if l.loan != nil {
		return statefulLoan(l.loan.loan)
	}
	return l.pod.stateful()
}
