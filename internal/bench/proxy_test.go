package bench

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"sync"
	"testing"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
	"github.com/poolmgr/poolmgr/proxy"
)

func BenchmarkProxy(b *testing.B) {
	cluster := fake.New()
	cluster.Serve(func(backend.Pod) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "hello") })
	})
	m, fn := onFake(b, poolmgr.Config{Backend: cluster}), function(0)
	lease, err := m.Acquire(b.Context(), fn)
	check(b, err)
	lease.Release()
	ours := httptest.NewServer(&proxy.Handler{
		Manager: m,
		Route:   func(*http.Request) (proxy.Target, error) { return proxy.Target{Function: fn}, nil },
	})
	defer ours.Close()

	pod, transport := &url.URL{Scheme: "http", Host: lease.Address()}, &http.Transport{MaxIdleConnsPerHost: 1024, DisableCompression: true}
	defer transport.CloseIdleConnections()
	plain := httptest.NewServer(&httputil.ReverseProxy{
		Rewrite:    func(r *httputil.ProxyRequest) { r.SetURL(pod); r.SetXForwarded() },
		Transport:  transport,
		BufferPool: &buffers{sync.Pool{New: func() any { return new([32 << 10]byte) }}},
	})
	defer plain.Close()

	rates := alternate(41, func() float64 { return throughput(b, ours) }, func() float64 { return throughput(b, plain) })
	atLeast("Warm requests through `proxy`, against a plain `ReverseProxy`", rates[0], rates[1], 0.9)
}

type buffers struct{ pool sync.Pool }

func (p *buffers) Get() []byte  { return p.pool.Get().(*[32 << 10]byte)[:] }
func (p *buffers) Put(b []byte) { p.pool.Put((*[32 << 10]byte)(b)) }

// throughput uses a client that is as light as can be, so that it hides little of the difference.
func throughput(b *testing.B, server *httptest.Server) float64 {
	const connections, requests = 32, 150
	request := []byte("GET /greet?name=ada HTTP/1.1\r\nHost: h\r\nUser-Agent: bench\r\nAccept: */*\r\n\r\n")
	return connections * requests / timed(func() {
		atOnce(connections, func(int) {
			conn, err := net.Dial("tcp", server.Listener.Addr().String())
			check(b, err)
			defer conn.Close()
			in := bufio.NewReader(conn)
			for range requests {
				_, _ = conn.Write(request)
				response, err := http.ReadResponse(in, nil)
				check(b, err)
				if response.Body.Close(); response.StatusCode != http.StatusOK {
					b.Error(response.Status)
					return
				}
			}
		})
	}).Seconds()
}

func atOnce(n int, work func(i int)) {
	var all sync.WaitGroup
	for i := range n {
		all.Go(func() { work(i) })
	}
	all.Wait()
}
