package peers

import (
	"context"
	"errors"
	"io"
	"net"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/peerstest"
)

const loopback = "127.0.0.1:0"

func newPeers(t testing.TB, listen string) *channel {
	t.Helper()
	p, err := New(Config{Listen: listen})
	if err != nil {
		t.Fatal(err)
	}
	return p.(*channel)
}

// goroutines returns the stacks of those that belong to this package, its tests' helpers, or net/http.
func goroutines() (found []string) {
	buffer := make([]byte, 4<<20)
	for stack := range strings.SplitSeq(string(buffer[:runtime.Stack(buffer, true)]), "\n\n") {
		if !strings.Contains(stack, "\ntesting.") && (strings.Contains(stack, "poolmgr/") || strings.Contains(stack, "net/http") || strings.Contains(stack, "crypto/tls")) {
			found = append(found, stack)
		}
	}
	return found
}

// leavesNoGoroutine checks after the test's other clean-up. Nothing can wait for the last few
// instructions of a goroutine, so it yields until they have run.
func leavesNoGoroutine(t *testing.T) {
	t.Cleanup(func() {
		for start := time.Now(); len(goroutines()) > 0; runtime.Gosched() {
			if time.Since(start) > 5*time.Second {
				t.Fatalf("goroutines are left:\n%s", strings.Join(goroutines(), "\n\n"))
			}
		}
	})
}

func listenTCP(t testing.TB) net.Listener {
	t.Helper()
	l, err := net.Listen("tcp", loopback)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.Close() })
	return l
}

func TestPeersConform(t *testing.T) {
	for name, listen := range map[string]string{"IPv4": loopback, "IPv6": "[::1]:0"} {
		t.Run(name, func(t *testing.T) {
			l, err := net.Listen("tcp", listen)
			if err != nil {
				t.Skip(err)
			}
			l.Close()
			peerstest.Run(t, func(t *testing.T, check func(*testing.T, peerstest.Network)) {
				leavesNoGoroutine(t)
				check(t, func() backend.Peers { return newPeers(t, listen) })
			})
		})
	}
}

func TestNothingIsBoundOrStartedUntilListen(t *testing.T) {
	leavesNoGoroutine(t)
	taken := listenTCP(t).Addr().String()
	p := newPeers(t, taken)
	if _, err := p.Listen(peerstest.Anyone, peerstest.Echo); err == nil || !strings.Contains(err.Error(), taken) {
		t.Errorf("Listen on a port that is taken: %v", err)
	}
}

func TestCloseEndsWritesThatTheOtherEndDoesNotRead(t *testing.T) {
	for _, end := range []string{"dialed", "served"} {
		t.Run(end, func(t *testing.T) {
			leavesNoGoroutine(t)
			this, other, _ := peerstest.Connect(t, newPeers(t, loopback), newPeers(t, loopback))
			if end == "served" {
				this, other = other, this
			}
			var wg sync.WaitGroup
			wg.Go(func() { peerstest.ExpectEnd(t, this) })
			wg.Go(func() { writeTooMuch(t, this) })
			peerstest.Expect(t, other, "\x00")
			this.Close()
			wg.Wait()
		})
	}
}

func writeTooMuch(t *testing.T, w io.Writer) {
	if _, err := w.Write(make([]byte, 16<<20)); err == nil {
		t.Error("a write that nobody read succeeded")
	}
}

// A frozen process does not even empty its socket, so no frame or alert can be sent to it.
func TestCloseDoesNotWaitForAFrozenPeer(t *testing.T) {
	leavesNoGoroutine(t)
	a, b := newPeers(t, loopback), newPeers(t, loopback)
	peerstest.Listen(t, a, peerstest.Anyone, peerstest.Echo)
	use := func(_ string, s io.ReadWriteCloser) {
		var wg sync.WaitGroup
		wg.Go(func() { _, _ = io.Copy(io.Discard, s) })
		_, _ = s.Write(make([]byte, 64<<20))
		wg.Wait()
	}
	to := peerstest.Listen(t, b, peerstest.Anyone, use)

	// The relay passes a quarter of a megabyte each way, and then freezes.
	relay, back := listenTCP(t), connect(t, to.Address)
	fronts := make(chan net.Conn, 1)
	var moving, using sync.WaitGroup
	moving.Go(func() {
		front, err := relay.Accept()
		if err != nil {
			t.Error(err)
			return
		}
		fronts <- front
		moving.Go(func() { _, _ = io.CopyN(front, back, 256<<10) })
		_, _ = io.CopyN(back, front, 256<<10)
	})
	s := peerstest.Dial(t, a, backend.Contact{Address: relay.Addr().String(), Key: to.Key})
	defer (<-fronts).Close()
	using.Go(func() { use("", s) })
	moving.Wait()
	a.Close()
	b.Close()
	using.Wait()
}

func TestADialThatGetsNoAnswerEndsWithItsContextOrClose(t *testing.T) {
	for _, want := range []error{context.Canceled, net.ErrClosed} {
		t.Run(want.Error(), func(t *testing.T) {
			leavesNoGoroutine(t)
			a := newPeers(t, loopback)
			peerstest.Listen(t, a, peerstest.Anyone, peerstest.Echo)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			// By the time it asks about the key, the dialer's own handshake is over.
			to := peerstest.Listen(t, newPeers(t, loopback), func(string) bool {
				if want == net.ErrClosed {
					a.Close()
				} else {
					cancel()
				}
				<-t.Context().Done()
				return true
			}, peerstest.Echo)
			if _, err := a.Dial(ctx, to); !errors.Is(err, want) {
				t.Errorf("Dial: %v, want %v", err, want)
			}
		})
	}
}

func TestAStreamOutlivesTheTimeToOpenIt(t *testing.T) {
	b := newPeers(t, loopback)
	b.patience = time.Second
	near, far, to := peerstest.Connect(t, newPeers(t, loopback), b)
	expectNothing(t, connect(t, to.Address)) // times out later than the stream would have
	peerstest.Send(t, near, "hello")
	peerstest.Expect(t, far, "hello")
}

// BenchmarkRoundTrip sends 64 bytes and waits for their echo. Bare TCP is the floor.
func BenchmarkRoundTrip(b *testing.B) {
	pingPong := func(b *testing.B, s io.ReadWriter) {
		b.ReportAllocs()
		message := make([]byte, 64)
		for b.Loop() {
			if _, err := s.Write(message); err != nil {
				b.Fatal(err)
			}
			if _, err := io.ReadFull(s, message); err != nil {
				b.Fatal(err)
			}
		}
	}
	b.Run("peers", func(b *testing.B) {
		p := newPeers(b, loopback)
		peerstest.Listen(b, p, peerstest.Anyone, peerstest.Echo)
		pingPong(b, peerstest.Dial(b, p, peerstest.Listen(b, newPeers(b, loopback), peerstest.Anyone, peerstest.Echo)))
	})
	b.Run("tcp", func(b *testing.B) {
		l := listenTCP(b)
		go func() {
			if c, err := l.Accept(); err == nil {
				defer c.Close()
				peerstest.Echo("", struct{ io.ReadWriteCloser }{c}) // hides splice
			}
		}()
		pingPong(b, connect(b, l.Addr().String()))
	})
}
