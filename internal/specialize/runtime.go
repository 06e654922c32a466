// Package specialize tells a runtime to load code that is on its disk, and says who is at fault
// when that fails.
package specialize

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"time"
)

// MaxOutput is how much of a runtime's error message is kept.
const MaxOutput = 2048

// envHeader, in the answer to a Request, says that the runtime knows Env. Others ignore the field.
const envHeader = "Poolmgr-Env"

const (
	peer = "the runtime"
	// maxSilence is how long an unused connection is trusted. Servers close silent connections,
	// and that could not be told from a crash in mid-call.
	maxSilence = 500 * time.Millisecond
)

// A Request names the code to load.
type Request struct {
	// V1 selects the first protocol, which carries none of the other fields.
	V1         bool              `json:"-"`
	Path       string            `json:"filepath"`
	EntryPoint string            `json:"functionName"`
	Env        map[string]string `json:"env,omitempty"`
}

// A Runtime is a runtime that is known to listen.
type Runtime struct {
	// MayBeProxy says that what listens may be a mesh's proxy, whose 503 means that the runtime is
	// still starting.
	MayBeProxy bool

	address string
	conn    *Conn
	dialed  time.Time
}

// Connect connects to the runtime at address. Callers do it before they fetch any code, so that
// a runtime that is still starting costs them one refused dial.
func Connect(ctx context.Context, address string) (*Runtime, error) {
	conn, err := Dial(ctx, peer, address)
	if err != nil {
		return nil, err
	}
	return &Runtime{address: address, conn: conn, dialed: time.Now()}, nil
}

// Close releases the connection.
func (r *Runtime) Close() { r.conn.Close() }

// Specialize sends the request, once.
func (r *Runtime) Specialize(ctx context.Context, req Request) error {
	if time.Since(r.dialed) > maxSilence {
		r.conn.Close()
		conn, err := Dial(ctx, peer, r.address)
		if err != nil {
			return Broken(ctx, peer, err)
		}
		r.conn = conn
	}
	if _, err := r.conn.Write(req.encode(r.conn.RemoteAddr().String())); err != nil {
		return Broken(ctx, peer, err)
	}
	resp, err := r.conn.ReadVerdict()
	if err != nil {
		return Broken(ctx, peer, err)
	}
	verdict := fmt.Errorf("the runtime answered %d", resp.StatusCode)
	if len(req.Env) > 0 && resp.Header.Get(envHeader) == "" {
		verdict = fmt.Errorf("the runtime does not know Code.Env, so update it or use Code.Secrets; it answered %d with no %s header", resp.StatusCode, envHeader)
	} else if resp.StatusCode < http.StatusMultipleChoices {
		return nil
	}
	kind := BadFunction
	if r.MayBeProxy && resp.StatusCode == http.StatusServiceUnavailable {
		kind = NotStarted
	}
	// The status is the verdict, so a message that breaks off or stalls changes nothing.
	_ = r.conn.SetReadDeadline(time.Now().Add(time.Second))
	output, _ := io.ReadAll(io.LimitReader(resp.Body, MaxOutput))
	return &Error{Kind: kind, Err: verdict, Output: output}
}

// encode returns the whole HTTP request, so that it leaves in one packet.
func (req Request) encode(host string) []byte {
	if req.V1 {
		return fmt.Appendf(nil, "POST /specialize HTTP/1.1\r\nHost: %s\r\nConnection: close\r\nContent-Length: 0\r\n\r\n", host)
	}
	body, _ := json.Marshal(req) // Strings always encode.
	return fmt.Appendf(nil, "POST /v2/specialize HTTP/1.1\r\nHost: %s\r\nConnection: close\r\n"+
		"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s", host, len(body), body)
}
