package proxy

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
)

// A webSocket is the body of a response that switched protocols. It ends when the function closes it.
type webSocket struct{ *exchange }

func (s webSocket) Write(p []byte) (int, error) {
	s.call.moved()
	return s.conn.Conn.Write(p)
}

func (s webSocket) CloseWrite() error { return s.conn.Conn.(*net.TCPConn).CloseWrite() }

// tunnel joins the client's connection to the pod's, until the function closes its own.
func (s *serving) tunnel(res *http.Response, pod webSocket) {
	refuse := func(err error) {
		pod.end(err)
		s.fail(err)
	}
	if to, asked := res.Header.Get("Upgrade"), res.Request.Header.Get("Upgrade"); !strings.EqualFold(to, asked) {
		refuse(fmt.Errorf("the function switched to the protocol %.32q, and not to %q", to, asked))
		return
	}
	h := s.w.Header()
	client, buffered, err := http.NewResponseController(s.w).Hijack()
	if err != nil {
		refuse(fmt.Errorf("a WebSocket needs the client's connection, which the host's %T does not give: %w", s.w, err))
		return
	}
	defer client.Close()
	defer context.AfterFunc(s.call.ctx, func() { client.Close() })() // a write may be waiting for the client

	addHeaders(h, res.Header)
	_, _ = buffered.WriteString("HTTP/1.1 101 Switching Protocols\r\n")
	_ = h.Write(buffered)
	_, _ = buffered.WriteString("\r\n")
	if err = buffered.Flush(); err == nil {
		go func() {
			early := io.LimitReader(buffered, int64(buffered.Reader.Buffered()))
			_, _ = io.Copy(pod, io.MultiReader(early, clientSide{client, pod}))
			_ = pod.CloseWrite()
		}()
		_, err = io.Copy(client, pod)
	}
	if err != nil {
		pod.end(clientLeft(err)) // unless the pod's side failed, which has ended it
	}
	s.log(pod.result())
}

// A clientSide ends a WebSocket when its client's connection fails. A clean end is for the function to answer.
type clientSide struct {
	client io.Reader
	socket webSocket
}

func (f clientSide) Read(p []byte) (int, error) {
	n, err := f.client.Read(p)
	if err != nil && err != io.EOF {
		f.socket.end(clientLeft(err))
	}
	return n, err
}
