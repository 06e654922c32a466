package runtimetest

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"testing"
	"time"
)

// Node parses HTTP itself, but Python's server leaves the body to the runtime.
func FuzzPythonReadsAChunkedBodyAsGoDoes(f *testing.F) {
	for _, chunks := range []string{"2\r\nhi\r\nA;name=value\r\n0123456789\r\n0\r\nSum: 7\r\n\r\n", "5\r\nhi", "-1\r\n", "ffffffffff\r\n", ""} {
		f.Add([]byte(chunks))
	}
	p := python.startIn(f, "").mustLoad(f, single("def main(request): return request.body"))
	f.Fuzz(func(t *testing.T, chunks []byte) {
		if len(chunks) > 1000 { // the runtime's limit on a line is lower than Go's
			return
		}
		conn := p.dial(t).(*net.TCPConn)
		_ = conn.SetLinger(0) // or the ports would run out
		_ = conn.SetDeadline(time.Now().Add(time.Minute))
		fmt.Fprintf(conn, "POST / HTTP/1.1\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n%s", chunks)
		_ = conn.CloseWrite()
		resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
		if err != nil {
			t.Fatal(err)
		}
		got, _ := io.ReadAll(resp.Body)
		want, err := io.ReadAll(httputil.NewChunkedReader(bytes.NewReader(chunks)))
		if err == nil && (resp.StatusCode != http.StatusOK || !bytes.Equal(got, want)) || resp.StatusCode >= 500 {
			t.Errorf("got %d %q; Go reads %q, %v", resp.StatusCode, got, want, err)
		}
	})
}
