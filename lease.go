package poolmgr

import "github.com/poolmgr/poolmgr/backend"

// A Lease is one request's hold on a specialized pod. End it with Release or Discard; ending it
// again does nothing. Its methods are safe for concurrent use, and do nothing on a nil Lease.
// Do not copy it.
type Lease struct {
	manager *manager
	pod     *pod
	began   instant // zero once it has ended; guarded by the function's lock
}

// Address returns the host:port to send the request to.
func (l *Lease) Address() string {
	if l.empty() {
		return ""
	}
	return l.pod.info.Address
}

// Pod returns the pod that the lease is on.
func (l *Lease) Pod() backend.Pod {
	if l.empty() {
		return backend.Pod{}
	}
	return l.pod.info
}

// Release says that the request is over. The pod's idle clock starts now.
func (l *Lease) Release() {
	if !l.empty() && !l.pod.function.releaseWarm(l, l.manager.clock()) {
		l.manager.release(l, false)
	}
}

// Discard says that the request is over and that the pod is bad. The pod gets no new leases, and
// is deleted when its others have ended. If a function's pods keep being discarded within seconds
// of loading, its callers wait longer and longer for the next, up to 10 seconds.
func (l *Lease) Discard() {
	if !l.empty() {
		l.manager.release(l, true)
	}
}

// Done returns a channel that is closed when the pod is lost: it failed, it was deleted from
// outside, its drain ran past MaxFunctionTimeout, or this instance was taken for dead. Once the
// lease has ended, the channel means nothing.
func (l *Lease) Done() <-chan struct{} {
	if l.empty() {
		return nil
	}
	return l.pod.lost
}

// Err returns nil until Done is closed, and then an error that wraps [ErrPodLost] and says why.
func (l *Lease) Err() error {
	select {
	case <-l.Done():
		return l.pod.function.wrap(l.pod.err)
	default:
		return nil
	}
}

func (l *Lease) empty() bool { return l == nil || l.pod == nil }
