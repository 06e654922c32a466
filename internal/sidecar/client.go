package sidecar

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"
	"unicode"

	"github.com/poolmgr/poolmgr/internal/install"
	"github.com/poolmgr/poolmgr/internal/specialize"
)

const (
	peer = "the sidecar"
	// greetingTimeout bounds the wait for 100, which depends on no function and takes a sound
	// sidecar under a millisecond.
	greetingTimeout = 5 * time.Second
)

// A Call is a request to a sidecar that is ready for a function.
type Call struct {
	conn           *specialize.Conn
	address, token string
}

// Open starts a call, and returns once the sidecar has asked for the function. Closing the call
// without a Load leaves the pod untouched.
func Open(ctx context.Context, address, token string) (*Call, error) {
	if token == "" || strings.ContainsFunc(token, unicode.IsControl) {
		return nil, specialize.BadPod.Errorf("the pod has a sidecar but no valid token")
	}
	return open(ctx, address, token, loadPath)
}

func open(ctx context.Context, address, token, path string) (*Call, error) {
	call, ready, err := greet(ctx, address, token, path)
	if err == nil && !ready {
		if err = call.probe(ctx); err == nil {
			call, _, err = greet(ctx, address, token, path)
		}
	}
	if err != nil {
		return nil, err
	}
	_ = call.conn.SetDeadline(time.Time{})
	return call, nil
}

// greet starts a call and waits for a 100. It reports whether that was surely a sidecar's.
func greet(ctx context.Context, address, token, path string) (call *Call, ready bool, err error) {
	conn, err := specialize.Dial(ctx, peer, address)
	if err != nil {
		return nil, false, err
	}
	_ = conn.SetDeadline(time.Now().Add(greetingTimeout))
	// If the write fails, so does the read.
	_, _ = fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: sidecar\r\nAuthorization: Bearer %s\r\nConnection: close\r\n"+
		"Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n", path, token)
	resp, err := conn.ReadResponse()
	if err == nil && resp.StatusCode == http.StatusContinue {
		return &Call{conn, address, token}, resp.Header.Get(readyHeader) != "", nil
	}
	defer conn.Close()
	if err != nil {
		return nil, false, noAnswer(ctx, err)
	}
	return nil, false, readFailure(resp, specialize.NotStarted)
}

// probe ends the call with no function, and returns nil if a sidecar that is ready answered it.
func (c *Call) probe(ctx context.Context) error {
	defer c.Close()
	_, _ = io.WriteString(c.conn, "0\r\n\r\n")
	resp, err := c.conn.ReadVerdict()
	if err != nil {
		return noAnswer(ctx, err)
	}
	if err := readFailure(resp, specialize.NotStarted); err.Error() != noFunction {
		return err
	}
	return nil
}

func noAnswer(ctx context.Context, err error) error {
	return specialize.BadPod.Errorf("the sidecar did not answer: %w", cmp.Or(ctx.Err(), err))
}

// Close ends the call.
func (c *Call) Close() { c.conn.Close() }

// Load sends the function, and returns nil once the runtime has loaded it.
func (c *Call) Load(ctx context.Context, m *install.Manifest, payload [][]byte) error {
	if len(m.Env) > 0 {
		c.Close()
		again, err := open(ctx, c.address, c.token, envLoadPath)
		if err != nil {
			return err
		}
		c.conn = again.conn
	}
	line, err := json.Marshal(m)
	if err != nil {
		return err
	}
	line = append(line, '\n')
	size := len(line)
	for _, part := range payload {
		size += len(part)
	}
	// The body is one chunk, written straight from the host's slices. If the write fails, the read
	// finds either the sidecar's reason or the same broken connection.
	chunk := append(net.Buffers{fmt.Appendf(nil, "%x\r\n", size), line}, payload...)
	chunk = append(chunk, []byte("\r\n0\r\n\r\n"))
	_, _ = chunk.WriteTo(c.conn.Conn)

	resp, err := c.conn.ReadVerdict()
	switch {
	case err != nil:
		return specialize.Broken(ctx, peer, err)
	case resp.StatusCode == http.StatusNoContent:
		return nil
	}
	// The sidecar was there a moment ago, and may have been sent the function.
	return readFailure(resp, specialize.BadPod)
}

// readFailure turns an answer into an error. A proxy's word that it did not get through is of the
// kind unreached.
func readFailure(resp *http.Response, unreached specialize.Kind) error {
	var f failure
	if json.NewDecoder(resp.Body).Decode(&f) != nil || f.Kind == "" || f.Message == "" {
		switch resp.StatusCode {
		case http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
			return unreached.Errorf("a proxy before the sidecar answered %d", resp.StatusCode)
		}
		return specialize.BadPod.Errorf("the sidecar answered %d with no reason; is it poolmgr-loader?", resp.StatusCode)
	}
	if resp.StatusCode == http.StatusNotFound {
		// Every sidecar knows loadPath. The pod is sound, and the next one would say the same.
		return specialize.BadFunction.Errorf("the sidecar does not know Code.Env; update its image")
	}
	if f.Kind != specialize.NotStarted && f.Kind != specialize.BadFunction {
		f.Kind = specialize.BadPod // The safe reading of a kind from a later release.
	}
	return &specialize.Error{Kind: f.Kind, Err: errors.New(f.Message), Output: f.Output[:min(len(f.Output), specialize.MaxOutput)]}
}
