package fake

import (
	"bytes"
	"context"
	"io"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/tail"
)

var _ backend.OutputReader = (*Backend)(nil)

// Print adds text to what the named pod has printed, all of which is kept. It does nothing if there
// is no such pod, or its runtime has ended.
func (b *Backend) Print(pod, text string) {
	c := b.lock()
	defer c.mu.Unlock()
	for _, p := range c.named.Get(pod) {
		if !p.stopped {
			p.output = append(p.output, text...)
			p.wakeReaders()
		}
	}
}

func (p *pod) wakeReaders() {
	if p.printed != nil {
		close(p.printed)
		p.printed = nil
	}
}

// ReadOutput implements [backend.OutputReader]. Hooks and outages affect the call, and not the reading.
func (b *Backend) ReadOutput(ctx context.Context, req backend.OutputRequest) (io.ReadCloser, error) {
	r, err := read(ctx, b, Call{Op: OpReadOutput, Name: req.Name}, func(c *cluster) (r follower) {
		if r.pod = c.pods.Get(key{req.Scope, req.Name}); r.pod != nil {
			r.unread.Write(tail.Lines(r.pod.output, req.Lines))
			r.seen = len(r.pod.output)
		}
		return r
	})
	if err != nil {
		return nil, err
	}
	if r.pod == nil {
		return nil, podError(req.Name, backend.ErrNotFound)
	}
	r.via, r.follow = b, req.Follow
	r.ctx, r.cancel = context.WithCancel(ctx)
	return &r, nil
}

type follower struct {
	via    *Backend
	pod    *pod
	follow bool
	ctx    context.Context
	cancel context.CancelFunc
	unread bytes.Buffer
	seen   int // how much of the pod's output has been through unread, or was left out
}

func (r *follower) Read(to []byte) (int, error) {
	for r.ctx.Err() == nil {
		if r.unread.Len() > 0 || !r.follow {
			return r.unread.Read(to)
		}
		if more := r.fetch(); more != nil {
			select {
			case <-more:
			case <-r.ctx.Done():
			}
		}
	}
	return 0, r.ctx.Err()
}

// fetch takes what is new. If there is nothing, and may yet be, it returns what to wait on.
func (r *follower) fetch() <-chan struct{} {
	defer r.via.lock().mu.Unlock()
	p := r.pod
	r.unread.Write(p.output[r.seen:])
	r.seen, r.follow = len(p.output), !p.stopped
	if r.unread.Len() > 0 || p.stopped {
		return nil
	}
	if p.printed == nil {
		p.printed = make(chan struct{})
	}
	return p.printed
}

func (r *follower) Close() error {
	r.cancel()
	return nil
}
