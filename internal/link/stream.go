package link

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/poolmgr/poolmgr/internal/loan"
)

const (
	// maxMessage bounds a message. The longest is a table, or has an error's text.
	maxMessage = 32 << 10
	// maxBacklog bounds the bytes that wait for a stream. Beyond it, a new stream starts afresh.
	maxBacklog = 256 << 20
)

var errBacklog = errors.New("it has stopped reading")

// A stream carries messages, each after its size in four bytes. Its send never waits.
type stream struct {
	raw    io.ReadWriteCloser
	reader *bufio.Reader
	ctx    context.Context
	cancel context.CancelCauseFunc
	wake   chan struct{}
	done   sync.WaitGroup

	mu      sync.Mutex
	backlog []byte
}

// open starts a stream's goroutines. They end with the context, or at the first error.
func open(ctx context.Context, raw io.ReadWriteCloser) *stream {
	s := &stream{raw: raw, reader: bufio.NewReaderSize(raw, 4+maxMessage), wake: make(chan struct{}, 1)}
	s.ctx, s.cancel = context.WithCancelCause(ctx)
	s.done.Go(s.keepWriting)
	s.done.Go(func() {
		<-s.ctx.Done()
		_ = raw.Close()
		s.nudge()
	})
	return s
}

func (s *stream) end() {
	s.cancel(nil)
	s.done.Wait()
}

func (s *stream) nudge() {
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

func (s *stream) send(m *loan.Message) {
	s.mu.Lock()
	start := len(s.backlog)
	if start > maxBacklog {
		s.cancel(errBacklog)
	} else {
		s.backlog = m.Append(append(s.backlog, 0, 0, 0, 0))
		binary.BigEndian.PutUint32(s.backlog[start:], uint32(len(s.backlog)-start-4))
	}
	s.mu.Unlock()
	s.nudge()
}

// keepWriting writes all that waits in one call.
func (s *stream) keepWriting() {
	var batch []byte
	for <-s.wake; s.ctx.Err() == nil; <-s.wake {
		s.mu.Lock()
		batch, s.backlog = s.backlog, batch[:0]
		s.mu.Unlock()
		if len(batch) == 0 {
			continue
		}
		if _, err := s.raw.Write(batch); err != nil {
			s.cancel(err)
		}
		if cap(batch) > maxMessage {
			batch = nil
		}
	}
}

func (s *stream) read() (loan.Message, error) {
	frame, err := s.reader.Peek(4)
	if err != nil {
		return loan.Message{}, err
	}
	size := binary.BigEndian.Uint32(frame)
	if size > maxMessage {
		return loan.Message{}, fmt.Errorf("a message of %d bytes; the limit is %d", size, maxMessage)
	}
	if frame, err = s.reader.Peek(4 + int(size)); err != nil {
		return loan.Message{}, err
	}
	defer func() { _, _ = s.reader.Discard(len(frame)) }()
	return loan.Decode(frame[4:])
}
