package peers

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/peerstest"
)

func connect(t testing.TB, address string) net.Conn {
	t.Helper()
	c, err := net.Dial("tcp", address)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { c.Close() })
	return c
}

// expectNothing checks that the connection is ended, with no more than a TLS alert.
func expectNothing(t *testing.T, c net.Conn) {
	t.Helper()
	_ = c.SetReadDeadline(time.Now().Add(30 * time.Second))
	got, err := io.ReadAll(c)
	if alert := len(got) == 7 && got[0] == 21; len(got) > 0 && !alert || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("read %q, %v; want only the connection's end", got, err)
	}
}

// A port is an instance that knows one friend.
type port struct {
	backend.Contact
	host, friend *channel
}

// newPort fails the test if a stranger is served, or anything is logged.
func newPort(t *testing.T, patience time.Duration) port {
	var logged bytes.Buffer
	before := log.Writer()
	log.SetOutput(&logged)
	t.Cleanup(func() {
		log.SetOutput(before)
		if logged.Len() > 0 {
			t.Errorf("the log has:\n%s", &logged)
		}
	})
	leavesNoGoroutine(t)
	p := port{host: newPeers(t, loopback), friend: newPeers(t, loopback)}
	p.host.patience = patience
	friend := peerstest.Listen(t, p.friend, peerstest.Anyone, peerstest.Echo)
	p.Contact = peerstest.Listen(t, p.host, func(key string) bool { return key == friend.Key }, func(key string, s io.ReadWriteCloser) {
		if key != friend.Key {
			t.Errorf("%q was served", key)
		}
		peerstest.Echo(key, s)
	})
	return p
}

func (p port) servesItsFriend(t *testing.T) {
	t.Helper()
	s := peerstest.Dial(t, p.friend, p.Contact)
	defer s.Close()
	peerstest.Send(t, s, "hello")
	peerstest.Expect(t, s, "hello")
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func unknownCertificate(t *testing.T) *tls.Certificate {
	c, _, err := newCertificate()
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestAStrangerIsRefusedInTheHandshake(t *testing.T) {
	p := newPort(t, time.Hour)
	unknown := unknownCertificate(t)
	otherKind := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	blank := new(x509.Certificate)
	for name, alter := range map[string]func(*tls.Config){
		"no certificate": func(c *tls.Config) { c.Certificates = nil },
		"an unknown key": func(c *tls.Config) { c.Certificates[0] = *unknown },
		"a key of another kind": func(c *tls.Config) {
			der := must(x509.CreateCertificate(rand.Reader, blank, blank, otherKind.Public(), otherKind))
			c.Certificates[0] = tls.Certificate{Certificate: [][]byte{der}, PrivateKey: otherKind}
		},
		"a peer's certificate without its key": func(c *tls.Config) { c.Certificates[0].PrivateKey = unknown.PrivateKey },
		"a peer's certificate after its own": func(c *tls.Config) {
			c.Certificates[0] = tls.Certificate{
				Certificate: [][]byte{unknown.Certificate[0], p.friend.certificate.Certificate[0]},
				PrivateKey:  unknown.PrivateKey,
			}
		},
		"TLS 1.2":     func(c *tls.Config) { c.MinVersion, c.MaxVersion = tls.VersionTLS12, tls.VersionTLS12 },
		"HTTP/1":      func(c *tls.Config) { c.NextProtos = []string{"http/1.1"} },
		"no protocol": func(c *tls.Config) { c.NextProtos = nil },
	} {
		t.Run(name, func(t *testing.T) {
			config := tlsConfig(p.friend.certificate, nil)
			config.VerifyConnection = nil
			alter(config)
			// Once the handshake is over, an HTTP/2 server speaks first.
			n, err := tls.Client(connect(t, p.Address), config).Read(make([]byte, 1))
			if n != 0 || err == nil {
				t.Errorf("read %d bytes, %v", n, err)
			}
			p.servesItsFriend(t)
		})
	}
}

func TestPlainTextAndGarbageGetNothing(t *testing.T) {
	p := newPort(t, time.Hour)
	for name, text := range map[string]string{
		"HTTP/1":                 "POST " + streamPath + " HTTP/1.1\r\nHost: peer\r\n\r\n",
		"HTTP/2":                 "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
		"garbage":                strings.Repeat("\xff\x00\x7f", 100_000),
		"an oversized record":    "\x16\x03\x01\xff\xff",
		"an oversized handshake": "\x16\x03\x01\x00\x04\x01\xff\xff\xff",
		"a malformed handshake":  "\x16\x03\x01\x00\x05\x01\x00\x00\x01x",
	} {
		t.Run(name, func(t *testing.T) {
			c := connect(t, p.Address)
			_, _ = io.WriteString(c, text) // it may hang up before the end
			expectNothing(t, c)
			p.servesItsFriend(t)
		})
	}
}

func TestAServerWithTheWrongKeyIsToldNothing(t *testing.T) {
	p := newPort(t, time.Hour)
	for name, chain := range map[string][][]byte{
		"its own certificate":                   nil,
		"the right certificate without its key": p.host.certificate.Certificate,
	} {
		t.Run(name, func(t *testing.T) {
			certificate := unknownCertificate(t)
			if chain != nil {
				certificate.Certificate = chain
			}
			l := tls.NewListener(listenTCP(t), tlsConfig(certificate, peerstest.Anyone))
			handshake := make(chan error)
			go func() {
				c := must(l.Accept())
				defer c.Close()
				handshake <- c.(*tls.Conn).Handshake()
			}()
			_, err := p.friend.Dial(t.Context(), backend.Contact{Address: l.Addr().String(), Key: p.Key})
			if err == nil || chain == nil && !errors.Is(err, errWrongKey) {
				t.Errorf("Dial: %v", err)
			}
			if <-handshake == nil {
				t.Error("the handshake succeeded")
			}
		})
	}
}

func TestConnectionsThatOpenNoStreamTimeOut(t *testing.T) {
	p := newPort(t, 200*time.Millisecond)
	silent, halfway := connect(t, p.Address), connect(t, p.Address)
	peerstest.Send(t, halfway, "\x16\x03\x01")
	// A peer that stops after its handshake is sent HTTP/2's settings.
	_, _ = io.Copy(io.Discard, tls.Client(connect(t, p.Address), tlsConfig(p.friend.certificate, peerstest.Anyone)))
	expectNothing(t, silent)
	expectNothing(t, halfway)
}

func TestSilentConnectionsAreBoundedAndKeepNoPeerOut(t *testing.T) {
	p := newPort(t, time.Hour)
	before := peerstest.Dial(t, p.friend, p.Contact)
	var silent []net.Conn
	for range lobbySize + 100 {
		silent = append(silent, connect(t, p.Address))
	}
	for _, c := range silent[:100] {
		expectNothing(t, c)
	}
	p.servesItsFriend(t)
	peerstest.Send(t, before, "hello")
	peerstest.Expect(t, before, "hello")

	p.host.Close()
	for _, c := range silent {
		expectNothing(t, c)
	}
}

// A visitor is a connection with only a source.
type visitor struct {
	net.Conn
	from   byte
	closed bool
}

func (v *visitor) RemoteAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, v.from)} }
func (v *visitor) Close() error         { v.closed = true; return nil }

func TestAFloodFromOneAddressDisplacesOnlyItself(t *testing.T) {
	var l lobby
	all := []*visitor{{from: 1}}
	for range 3 * lobbySize {
		all = append(all, &visitor{from: 2})
	}
	for _, v := range all {
		l.enter(v)
	}
	for i, v := range all {
		if want := i > 0 && i <= len(all)-lobbySize; v.closed != want {
			t.Fatalf("connection %d: closed is %t", i, v.closed)
		}
		l.leave(v)
	}
	if len(l.waiting)+len(l.from) > 0 {
		t.Errorf("the lobby still has %v, from %v", l.waiting, l.from)
	}
}

func TestAPeerThatAsksForAnythingElseIsNotFound(t *testing.T) {
	p := newPort(t, time.Hour)
	transport := &http.Transport{Protocols: onlyHTTP2(), TLSClientConfig: tlsConfig(p.friend.certificate, peerstest.Anyone)}
	defer transport.CloseIdleConnections()
	response := must((&http.Client{Transport: transport}).Post("https://"+p.Address+"/v2/stream", "", nil))
	defer response.Body.Close()
	if response.StatusCode != http.StatusNotFound {
		t.Errorf("the answer is %s", response.Status)
	}
}
