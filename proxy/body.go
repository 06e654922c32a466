package proxy

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// readAhead is how much of a body is read before a pod wants it.
	readAhead = 64 << 10
	// continuePatience is what a runtime that ignores "Expect: 100-continue" costs. Clients that
	// send the header wait for a second.
	continuePatience = 250 * time.Millisecond
)

// A requestBody keeps a request's body from one attempt to the next, and records how far it has been
// read. Package http waits for a read even after a timeout, so a goroutine waits for the client instead.
type requestBody struct {
	call   *call
	source io.ReadCloser // nil if there is no body

	invited  chan struct{} // closed once the pod wants the body; nil unless the request asks first
	inviting sync.Once
	answered atomic.Bool // the response has begun, so silence is no longer an invitation

	pumping         sync.Once
	filled, drained chan struct{} // each wakes the other side
	touched         atomic.Bool   // an attempt has begun to read, so there can be no other

	mu     sync.Mutex // guards the rest
	buffer bytes.Buffer
	err    error // what ended the source
}

func (b *requestBody) open(c *call, source io.ReadCloser, asksFirst bool) {
	b.call, b.source = c, source
	b.filled, b.drained = make(chan struct{}, 1), make(chan struct{}, 1)
	if asksFirst {
		b.invited = make(chan struct{})
	}
}

// invite lets the body of a request that asked first go.
func (b *requestBody) invite() {
	if b.invited == nil {
		return
	}
	b.inviting.Do(func() {
		if b.call.interim != nil {
			b.call.interim(http.StatusContinue, nil)
		}
		close(b.invited)
	})
}

// start begins to read the source.
func (b *requestBody) start() { b.pumping.Do(func() { go b.pump() }) }

func (b *requestBody) pump() {
	buf := copyBuffers.Get().(*[copyBufferSize]byte)
	defer copyBuffers.Put(buf)
	for ctx := b.call.ctx; ctx.Err() == nil; {
		if b.full() {
			select {
			case <-b.drained:
			case <-ctx.Done():
			}
			continue
		}
		n, err := b.source.Read(buf[:])
		b.call.moved()
		b.mu.Lock()
		b.buffer.Write(buf[:n])
		b.err = err
		b.mu.Unlock()
		if wake(b.filled); err != nil {
			return
		}
	}
}

func wake(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (b *requestBody) full() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.Len() > readAhead
}

// take reads what has come, without waiting.
func (b *requestBody) take(p []byte) (n int, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if n = copy(p, b.buffer.Next(len(p))); b.buffer.Len() == 0 {
		err = b.err
	}
	return n, err
}

func (b *requestBody) sourceErr() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.err
}

// failure returns why the source could not be read, or nil.
func (b *requestBody) failure() error {
	if err := b.sourceErr(); err != io.EOF {
		return err
	}
	return nil
}

// pending reports whether there is a body that has not been read to its end.
func (b *requestBody) pending() bool { return b.source != nil && b.sourceErr() != io.EOF }

// reader returns the body for one attempt, whose connection lasts as long as the context.
func (b *requestBody) reader(connection context.Context) io.ReadCloser {
	r := &bodyReader{body: b}
	r.wanted, r.close = context.WithCancel(connection)
	return r
}

type bodyReader struct {
	body   *requestBody
	wanted context.Context
	close  context.CancelFunc
}

func (r *bodyReader) Read(p []byte) (int, error) {
	b := r.body
	if !b.touched.Swap(true) && r.awaitInvitation() {
		b.start()
	}
	for r.wanted.Err() == nil {
		if n, err := b.take(p); n > 0 || err != nil || len(p) == 0 {
			wake(b.drained)
			return n, err
		}
		select {
		case <-b.filled:
		case <-r.wanted.Done():
		}
	}
	return 0, io.ErrClosedPipe
}

func (r *bodyReader) awaitInvitation() bool {
	b := r.body
	if b.invited == nil {
		return true
	}
	for silence := time.After(continuePatience); ; {
		select {
		case <-b.invited:
			return true
		case <-r.wanted.Done():
			return false
		case <-silence:
			if !b.answered.Load() {
				b.invite()
			}
		}
	}
}

// Close leaves the source to the call.
func (r *bodyReader) Close() error {
	r.close()
	return nil
}
