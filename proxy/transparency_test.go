package proxy

import (
	"io"
	"net"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

// A dialogue is an exchange, step by step. The client sends a step that starts with ">", and the pod
// one that starts with "<", or hangs up at a bare "<". No step is taken until the other end has seen the last.
type dialogue struct {
	name  string
	steps []string
	// differences are pairs: what is seen directly, and what through the proxy. docs/proxy.md lists each.
	differences []string
}

const (
	get     = ">GET / HTTP/1.1\nHost: h\n\n"
	post    = ">POST / HTTP/1.1\nHost: h\n"
	ok      = "<HTTP/1.1 200 OK\n"
	done    = ok + "Content-Length: 2\n\nhi"
	chunked = "Transfer-Encoding: chunked\n\n"
	expects = post + "Expect: 100-continue\n"
	proceed = "<HTTP/1.1 100 Continue\n\n"
)

func dialogues() []dialogue {
	large := strings.Repeat("0123456789", 30_000)
	length := "Content-Length: " + strconv.Itoa(len(large)) + "\n\n"
	all := []dialogue{
		{name: "request of known length, in pieces", steps: []string{post + "Content-Length: 4\n\n", ">ab", ">cd", done}},
		{name: "request in chunks", steps: []string{post + chunked, ">2;x=y\nab\n", ">2\ncd\n", ">0\n\n", done}},
		{name: "request of no chunks", steps: []string{post + chunked + "0\n\n", done}},
		{name: "request of length 0", steps: []string{post + "Content-Length: 0\n\n", done}},
		{name: "large request", steps: []string{post + length + large, done}},
		{name: "GET with a body", steps: []string{">GET / HTTP/1.1\nHost: h\nContent-Length: 2\n\nab", done}},
		{name: "both bodies at once", steps: []string{post + chunked, ok + chunked, ">1\na\n", "<1\nb\n", ">1\nc\n0\n\n", "<1\nd\n0\n\n"}},
		{name: "answer before the request's end", steps: []string{post + "Content-Length: 4\n\nab", "<HTTP/1.1 403 Forbidden\nContent-Length: 2\n\nno"}},
		{name: "request headers", steps: []string{">GET / HTTP/1.1\nHost: h:81\nA: 1\nA: 2\nB:\nC: é \"x\"\nCookie: a=1\nCookie: b=2\nUser-Agent: me\n" +
			"Authorization: Basic eA==\nAccept-Encoding: br\nRange: bytes=0-1\nTE: trailers\nVia: 1.1 x\nLong: " + large + "\n\n", done}},

		{name: "body accepted", steps: []string{expects + "Content-Length: 2\n\n", proceed, ">ab", done}},
		{name: "chunks accepted, and hints", steps: []string{expects + chunked, proceed + "HTTP/1.1 103 Early Hints\n\n", ">2\nab\n0\n\n", done}},

		{name: "response of known length, in pieces", steps: []string{get, ok + "Content-Length: 4\n\n", "<ab", "<cd"}},
		{name: "response whose first piece comes with its head", steps: []string{get, ok + "Content-Length: 4\n\nab", "<cd"}},
		{name: "response in chunks", steps: []string{get, ok + chunked, "<2;x=y\nab\n", "<2\ncd\n", "<0\n\n"}},
		{name: "response of no chunks", steps: []string{get, ok + chunked + "0\n\n"}},
		{name: "response of length 0", steps: []string{get, ok + "Content-Length: 0\n\n"}},
		{name: "response that ends with its connection", steps: []string{get, ok + "\n", "<ab", "<"}},
		{name: "large response", steps: []string{get, ok + length + large}},
		{name: "response cut short of its length", steps: []string{get, ok + "Content-Length: 4\n\nab", "<"}},
		{name: "response cut between chunks", steps: []string{get, ok + chunked + "2\nab\n", "<"}},
		{name: "response with no type", steps: []string{get, ok + "Content-Length: 6\n\n<html>"}},
		{name: "compressed response", steps: []string{get, ok + "Content-Encoding: gzip\nContent-Length: 2\n\nab"}},
		{name: "events", steps: []string{get, ok + "Content-Type: text/event-stream\n" + chunked, "<1\na\n", "<0\n\n"}},
		{name: "response headers", steps: []string{get, ok + "Set-Cookie: a=1\nSet-Cookie: b=2\nEmpty:\nX_y: é\nServer: s\nContent-Type:\nDate: " + longAgo +
			"\nLong: " + large + "\nContent-Length: 0\n\n"}},
		{name: "HEAD", steps: []string{">HEAD / HTTP/1.1\nHost: h\n\n", ok + "Content-Length: 7\n\n"}},
		{name: "HEAD with no length", steps: []string{">HEAD / HTTP/1.1\nHost: h\n\n", ok + chunked}},
		{name: "204", steps: []string{get, "<HTTP/1.1 204 No Content\n\n"}},
		{name: "304", steps: []string{get, "<HTTP/1.1 304 Not Modified\nEtag: \"a\"\n\n"}},
		{name: "interim answers", steps: []string{get, "<HTTP/1.1 102 Processing\n\n", "<HTTP/1.1 103 Early Hints\nLink: </a>\n\n", done}},

		{name: "trailers", steps: []string{get, ok + "Trailer: A, B\n" + chunked + "1\nx\n", "<0\nA: 1\nA: 2\nB: 3\n\n"}},
		{name: "trailers not announced", steps: []string{get, ok + chunked + "1\nx\n0\nA: 1\n\n"}},
		{name: "other trailers than announced", steps: []string{get, ok + "Trailer: A\n" + chunked + "0\nB: 1\n\n"}},
		{name: "trailer with a header's name", steps: []string{get, ok + "A: 1\nTrailer: A\n" + chunked + "0\nA: 2\n\n"}},

		{name: "WebSocket", steps: []string{">GET / HTTP/1.1\nHost: h\nConnection: keep-alive, Upgrade\nUpgrade: websocket\nSec-WebSocket-Key: k\n\n",
			"<HTTP/1.1 101 Switching Protocols\nConnection: Upgrade\nUpgrade: WebSocket\nSec-WebSocket-Accept: a\n\nfirst", ">ping", "<pong", "<"}},

		{"headers of one connection",
			[]string{">GET / HTTP/1.1\nHost: h\nConnection: A\nA: 1\nProxy-Authorization: x\n\n", ok + "Keep-Alive: timeout=5\nContent-Length: 0\n\n"},
			[]string{"A: 1\n", "", "Proxy-Authorization: x\n", "", "Keep-Alive: timeout=5\n", ""}},
		{"headers that could pass for the host's", []string{">GET / HTTP/1.1\nHost: h\nX_y: 1\nForwarded: for=x\n\n", done}, []string{"X_y: 1\n", "", "Forwarded: for=x\n", ""}},
		{"request trailers", []string{post + "Trailer: A\n" + chunked + "0\nA: 1\n\n", done}, []string{"Trailer: A\n", "", "A: 1\n", ""}},
		{"POST with no length", []string{post + "\n", done}, []string{"Host: h\n", "Content-Length: 0\nHost: h\n"}},
		{"GET of length 0", []string{">GET / HTTP/1.1\nHost: h\nContent-Length: 0\n\n", done}, []string{"Content-Length: 0\n", ""}},
		{"two User-Agents", []string{">GET / HTTP/1.1\nHost: h\nUser-Agent: a\nUser-Agent: b\n\n", done}, []string{"a | b", "a"}},
		{"Pragma", []string{get, ok + "Pragma: no-cache\nContent-Length: 0\n\n"}, []string{"OK\n", "OK\nCache-Control: no-cache\n"}},
		{"304 that describes a body", []string{get, "<HTTP/1.1 304 Not Modified\nContent-Type: a/b\nContent-Length: 7\n\n"}, []string{"Content-Length: 7\nContent-Type: a/b\n", ""}},
		{"words after the status", []string{get, "<HTTP/1.1 799 Odd\nContent-Length: 0\n\n"}, []string{"Odd", "status code 799"}},
		{"100 that nobody asked for", []string{get, proceed, done}, []string{"HTTP/1.1 100 Continue\n", ""}},
		{"HTTP/1.0 client", []string{">GET / HTTP/1.0\nHost: h\n\n", "<HTTP/1.0 200 OK\n\nab", "<"}, []string{"/ HTTP/1.0", "/ HTTP/1.1"}},
		{"HTTP/1.0 pod", []string{get, "<HTTP/1.0 200 OK\n\nab", "<"}, []string{"HTTP/1.0", "HTTP/1.1"}},
		{"whole URL", []string{">GET http://h/a HTTP/1.1\nHost: h\n\n", done}, []string{"http://h", ""}},
		{"path that is not well escaped", []string{">GET /a%2Fb|é HTTP/1.1\nHost: h\n\n", done}, []string{"|é", "%7C%C3%A9"}},
	}
	for _, target := range []string{
		"/a%2Fb", "/a%2fb%41%20", "//a//b/", "/a/./../b", "/a;b=c,d:e@f", "/!$&'()*+[]~", "/%25%32%46", "/%00%FF", "/?", "/?b=1&a=2;c&%zz=|&&", "/a??b",
	} {
		all = append(all, dialogue{name: "path " + target, steps: []string{">GET " + target + " HTTP/1.1\nHost: h\n\n", done}})
	}
	for _, method := range []string{"PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "PROPFIND", "M-SEARCH", "get"} {
		all = append(all, dialogue{name: method, steps: []string{">" + method + " / HTTP/1.1\nHost: h\nContent-Length: 1\n\na", done}})
	}
	for _, status := range []string{"201 Created", "205 Reset Content", "206 Partial Content", "302 Found", "401 Unauthorized", "408 Request Timeout", "503 Service Unavailable"} {
		all = append(all, dialogue{name: status, steps: []string{get, "<HTTP/1.1 " + status + "\nLocation: /a\nContent-Length: 0\n\n"}})
	}
	return all
}

// play takes the steps. After each it calls await with the end that should see it, and all that was sent there.
func (d dialogue) play(t *testing.T, front string, pods *net.TCPListener, await func(step int, end *wiretap, sent string, hungUp bool)) {
	conn, err := net.Dial("tcp", front)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	client, pod, sent := tap(conn, strings.HasPrefix(d.steps[0], ">HEAD")), (*wiretap)(nil), map[byte]string{}
	for i, step := range d.steps {
		from, text := client, strings.ReplaceAll(step[1:], "\n", "\r\n")
		if step[0] == '<' {
			from = pod
		}
		if _, _ = io.WriteString(from.conn, text); text == "" {
			from.conn.Close()
		}
		if pod == nil {
			_ = pods.SetDeadline(time.Now().Add(patience))
			conn, err := pods.Accept()
			if err != nil {
				t.Fatal(err)
			}
			defer conn.Close()
			pod = tap(conn, false)
		}
		sent[step[0]] += text
		await(i, map[byte]*wiretap{'>': pod, '<': client}[step[0]], sent[step[0]], text == "")
	}
}

func TestEachEndSeesThroughTheProxyWhatItSeesDirectlyAndAsSoon(t *testing.T) {
	for _, d := range dialogues() {
		t.Run(d.name, func(t *testing.T) {
			pods := listen(t)
			var direct []string
			d.play(t, pods.Addr().String(), pods, func(_ int, end *wiretap, sent string, hungUp bool) {
				eventually(t, "a step to arrive directly", func() bool { got, closed := end.state(); return got == sent && closed == hungUp })
				direct = append(direct, end.view())
			})
			for i := 0; i < len(d.differences); i += 2 {
				if !strings.Contains(strings.Join(direct, ""), d.differences[i]) {
					t.Errorf("neither end sees %q directly", d.differences[i])
				}
			}

			r := newRig(t, Target{}, nil)
			r.podsAt(pods.Addr().String())
			d.play(t, r.server.Listener.Addr().String(), pods, func(step int, end *wiretap, _ string, _ bool) {
				want := strings.NewReplacer(d.differences...).Replace(direct[step])
				for deadline := time.Now().Add(patience); end.view() != want; time.Sleep(time.Millisecond) {
					if time.Now().After(deadline) {
						t.Fatalf("after %.60q (-want +got):\n%.2000s", d.steps[step], cmp.Diff(want, end.view()))
					}
				}
			})
			r.expectLeases(0)
		})
	}
}

func listen(t *testing.T) *net.TCPListener {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.Close() })
	return l
}
