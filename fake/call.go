package fake

import (
	"context"
	"errors"

	"github.com/poolmgr/poolmgr/backend"
)

var errOutage = errors.New("fake: the cluster cannot be reached")

// An Op names a method of the backend contract.
type Op string

// The methods that a hook sees. LabelPod counts as OpUpdatePod.
const (
	OpCreatePod       Op = "CreatePod"
	OpUpdatePod       Op = "UpdatePod"
	OpDeletePod       Op = "DeletePod"
	OpWatch           Op = "Watch"
	OpCreateHeartbeat Op = "CreateHeartbeat"
	OpRenewHeartbeat  Op = "RenewHeartbeat"
	OpMarkDead        Op = "MarkDead"
	OpDeleteHeartbeat Op = "DeleteHeartbeat"
	OpReadTable       Op = "ReadTable"
	OpReplaceTable    Op = "ReplaceTable"
	OpWatchTable      Op = "WatchTable"
	OpList            Op = "List"
	OpReadOutput      Op = "ReadOutput"
)

// A Call tells a hook what was asked for.
type Call struct {
	// Op is the method.
	Op Op
	// Name is the pod's name or the instance's id. It is empty for a call that has neither.
	Name string
	// Record is the record to be stored, for OpCreatePod and OpUpdatePod.
	Record backend.Record
	// Table is the table to be stored, for OpReplaceTable.
	Table backend.Table
}

type hook = func(ctx context.Context, call Call, do func() error) error

// SetHook wraps this connection's calls from now on, all but Fingerprint and those whose context
// has ended already. The function do carries the call out, and the hook's result is the call's.
// So a hook can count a call, delay it, fail it by not calling do, or lose its reply by returning
// an error after do. Except for OpWatch and OpWatchTable, do ignores ctx and may be called after
// the hook has returned, as a write that lands late.
//
// Hooks run concurrently, with no lock held, and may use the Backend. Nil removes the hook.
func (b *Backend) SetHook(hook func(ctx context.Context, call Call, do func() error) error) {
	defer b.lock().mu.Unlock()
	b.hook = hook
}

// SetOutage cuts this connection off, or restores it. While it is cut off every call but
// Fingerprint fails and changes nothing, and running watches end with an error. Pods keep running.
func (b *Backend) SetOutage(down bool) {
	c := b.lock()
	defer c.mu.Unlock()
	b.outage = down
	if down {
		c.breakWatches(b, errOutage)
	}
}

// call runs do through the hook.
func (b *Backend) call(ctx context.Context, call Call, do func() error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	c := b.lock()
	hook := b.hook
	c.mu.Unlock()
	if hook == nil {
		return do()
	}
	return hook(ctx, call, do)
}

// reach runs f with the cluster locked, unless the connection is cut off.
func (b *Backend) reach(f func(*cluster) error) error {
	c := b.lock()
	defer c.mu.Unlock()
	if b.outage {
		return errOutage
	}
	return f(c)
}

// write is a call that takes effect in one step.
func (b *Backend) write(ctx context.Context, call Call, f func(*cluster) error) error {
	return b.call(ctx, call, func() error { return b.reach(f) })
}
