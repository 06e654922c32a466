//go:build linux || darwin

package local

import (
	"context"
	"io"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/tail"
)

// followInterval bounds how late a follower gets a line.
const followInterval = 50 * time.Millisecond

var _ backend.OutputReader = (*machine)(nil)

func (m *machine) ReadOutput(ctx context.Context, req backend.OutputRequest) (_ io.ReadCloser, err error) {
	defer wrap(&err, "read the output of pod", req.Name)
	s, err := m.scope(req.Scope, req.Name)
	if err != nil {
		return nil, err
	}
	if err := m.prepare(s); err != nil {
		return nil, err
	}
	p := s.pod(req.Name)
	h, err := p.openHistory()
	if missing(err) {
		return nil, backend.ErrNotFound
	} else if err != nil {
		return nil, err
	}
	text, next, err := h.last(ctx)
	if err != nil {
		h.close()
		return nil, err
	}

	ctx, cancel := context.WithCancel(ctx)
	r, w := io.Pipe()
	context.AfterFunc(ctx, func() { w.CloseWithError(ctx.Err()) })
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer h.close()
		err := send(w, tail.Lines(text, req.Lines))
		if err == nil && req.Follow {
			err = p.follow(ctx, h, next, w)
		}
		w.CloseWithError(err)
	}()
	return outputReader{r, cancel, done}, nil
}

// follow copies what the pod prints after an offset, until it has ended.
func (p podDir) follow(ctx context.Context, h history, offset int64, w io.Writer) error {
	for {
		// Asked first, so that the read which follows the pod's end has its last words.
		alive, err := p.knock(alivePipe, "")
		if err != nil {
			return err
		}
		var text []byte
		if text, offset, err = h.since(ctx, offset); err == nil {
			err = send(w, text)
		}
		switch {
		case err != nil:
			return err
		case len(text) == maxKept: // there may be more
		case !alive:
			return nil
		default:
			select {
			case <-time.After(followInterval):
			case <-ctx.Done():
				return ctx.Err()
			}
		}
	}
}

// send spares a pipe's reader an empty read.
func send(w io.Writer, text []byte) (err error) {
	if len(text) > 0 {
		_, err = w.Write(text)
	}
	return err
}

type outputReader struct {
	io.Reader
	cancel context.CancelFunc
	done   <-chan struct{}
}

func (r outputReader) Close() error {
	r.cancel()
	<-r.done
	return nil
}
