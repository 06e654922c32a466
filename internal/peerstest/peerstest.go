// Package peerstest checks that an implementation of backend.Peers keeps its contract.
package peerstest

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"regexp"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/poolmgr/poolmgr/backend"
)

// A Network makes new Peers that can reach each other.
type Network func() backend.Peers

// Run checks the contract. It calls within for each check, which must run that on a network.
func Run(t *testing.T, within func(t *testing.T, check func(*testing.T, Network))) {
	for _, c := range []struct {
		name  string
		check func(*testing.T, Network)
	}{
		{"ContactsAreWellFormedAndDistinct", contacts},
		{"ServeLearnsTheCallersKey", callersKey},
		{"EachWriteArrivesWithoutAnother", prompt},
		{"BytesStayInOrderBothWaysAtOnce", order},
		{"StreamsAreIndependent", independent},
		{"AKeyIsRefusedUntilItIsKnown", unknownKey},
		{"AnInstanceWithAnotherKeyIsNotTrusted", wrongKey},
		{"TheContextBoundsOnlyTheDial", dialContext},
		{"TheStreamIsClosedWhenServeReturns", serveReturns},
		{"ClosingAStreamEndsItsCallsAndTheOtherEnd", closeStream},
		{"AWriteJustBeforeCloseArrives", lastWrite},
		{"CloseEndsEveryStreamAndWaitsForServe", closePeers},
		{"CloseMayRaceWithDials", closeRace},
		{"CallsOutOfOrderFail", misuse},
	} {
		t.Run(c.name, func(t *testing.T) { within(t, c.check) })
	}
}

// Anyone knows every key.
func Anyone(string) bool { return true }

// Echo serves a stream by sending back what it reads.
func Echo(_ string, s io.ReadWriteCloser) { _, _ = io.Copy(s, s) }

// Listen starts p, and closes it when the test ends.
func Listen(t testing.TB, p backend.Peers, known func(string) bool, serve func(string, io.ReadWriteCloser)) backend.Contact {
	t.Helper()
	t.Cleanup(p.Close)
	contact, err := p.Listen(known, serve)
	if err != nil {
		t.Fatal(err)
	}
	return contact
}

// Dial opens a stream, or fails the test.
func Dial(t testing.TB, p backend.Peers, to backend.Contact) io.ReadWriteCloser {
	t.Helper()
	s, err := p.Dial(t.Context(), to)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

// Connect starts a and b, and returns the two ends of a stream that a dials to b, and b's contact.
// Every later stream to either is echoed.
func Connect(t testing.TB, a, b backend.Peers) (near, far io.ReadWriteCloser, to backend.Contact) {
	t.Helper()
	var taken atomic.Bool
	served := make(chan io.ReadWriteCloser, 1)
	Listen(t, a, Anyone, Echo)
	to = Listen(t, b, Anyone, func(key string, s io.ReadWriteCloser) {
		if taken.Swap(true) {
			Echo(key, s)
			return
		}
		served <- s
		<-t.Context().Done()
	})
	near = Dial(t, a, to)
	return near, <-served, to
}

// Send writes the text, or fails the test.
func Send(t testing.TB, w io.Writer, text string) {
	t.Helper()
	if n, err := io.WriteString(w, text); n != len(text) || err != nil {
		t.Fatalf("writing %q: %d, %v", text, n, err)
	}
}

// Expect reads the text, or fails the test.
func Expect(t testing.TB, r io.Reader, text string) {
	t.Helper()
	got := make([]byte, len(text))
	if n, err := io.ReadFull(r, got); err != nil || string(got) != text {
		t.Fatalf("read %q, %v; want %q", got[:n], err, text)
	}
}

// ExpectEnd fails the test unless the next read is an error.
func ExpectEnd(t testing.TB, r io.Reader) {
	t.Helper()
	if n, err := r.Read(make([]byte, 64)); n != 0 || err == nil {
		t.Errorf("read %d bytes, %v; want an error", n, err)
	}
}

// BothWays runs a check from the end that dialed, and again from the end that serves.
func BothWays(t *testing.T, network Network, check func(this, other io.ReadWriteCloser)) {
	near, far, _ := Connect(t, network(), network())
	check(near, far)
	near, far, _ = Connect(t, network(), network())
	check(far, near)
}

func refused(t *testing.T, p backend.Peers, to backend.Contact) {
	t.Helper()
	if s, err := p.Dial(t.Context(), to); s != nil || err == nil {
		t.Errorf("Dial(%v) = %v, %v; want only an error", to, s, err)
	}
}

func contacts(t *testing.T, network Network) {
	a, b := Listen(t, network(), Anyone, Echo), Listen(t, network(), Anyone, Echo)
	if a.Address == b.Address || a.Key == b.Key {
		t.Errorf("%v and %v are alike", a, b)
	}
	if host, port, err := net.SplitHostPort(a.Address); err != nil || host == "" || port == "0" {
		t.Errorf("the address is %q: %v", a.Address, err)
	}
	if !regexp.MustCompile(`^[ -~]{1,128}$`).MatchString(a.Key) {
		t.Errorf("the key is %q", a.Key)
	}
}

func callersKey(t *testing.T, network Network) {
	a := network()
	from := Listen(t, a, Anyone, Echo)
	to := Listen(t, network(), func(key string) bool { return key == from.Key }, func(key string, s io.ReadWriteCloser) {
		_, _ = io.WriteString(s, key)
		Echo(key, s)
	})
	Expect(t, Dial(t, a, to), from.Key)
}

func prompt(t *testing.T, network Network) {
	BothWays(t, network, func(this, other io.ReadWriteCloser) {
		for range 20 {
			Send(t, this, "")
			Send(t, this, "?")
			Expect(t, other, "?")
			Send(t, other, "!")
			Expect(t, this, "!")
		}
	})
}

func order(t *testing.T, network Network) {
	near, far, _ := Connect(t, network(), network())
	want := make([]byte, 6<<20) // more than HTTP/2's windows
	_, _ = rand.Read(want)
	var wg sync.WaitGroup
	for _, s := range []io.ReadWriteCloser{near, far} {
		wg.Go(func() {
			var reused []byte
			for rest, size := want, 1; len(rest) > 0; rest, size = rest[len(reused):], size*3%100_003 {
				reused = append(reused[:0], rest[:min(size, len(rest))]...)
				if _, err := s.Write(reused); err != nil {
					t.Error(err)
					return
				}
			}
		})
		wg.Go(func() {
			got := make([]byte, len(want))
			if n, err := io.ReadFull(s, got); err != nil || !bytes.Equal(got, want) {
				t.Errorf("read %d bytes that are not those written: %v", n, err)
			}
		})
	}
	wg.Wait()
}

func independent(t *testing.T, network Network) {
	a := network()
	first, far, to := Connect(t, a, network())
	second := Dial(t, a, to)
	Send(t, first, "first")
	Send(t, second, "second")
	Expect(t, second, "second")
	Expect(t, far, "first")
	first.Close()
	Send(t, second, "still")
	Expect(t, second, "still")
}

func unknownKey(t *testing.T, network Network) {
	var known atomic.Bool
	var served atomic.Int32
	a, b := network(), network()
	Listen(t, a, Anyone, Echo)
	to := Listen(t, b, func(string) bool { return known.Load() }, func(key string, s io.ReadWriteCloser) {
		served.Add(1)
		Echo(key, s)
	})
	refused(t, a, to)
	known.Store(true)
	s := Dial(t, a, to)
	Send(t, s, "hello")
	Expect(t, s, "hello")
	known.Store(false)
	refused(t, a, to)
	b.Close()
	if n := served.Load(); n != 1 {
		t.Errorf("%d streams were served, want 1", n)
	}
}

func wrongKey(t *testing.T, network Network) {
	a := network()
	from := Listen(t, a, Anyone, Echo)
	to := Listen(t, network(), Anyone, func(string, io.ReadWriteCloser) { t.Error("a stream was served") })
	refused(t, a, backend.Contact{Address: to.Address, Key: from.Key})
	refused(t, a, backend.Contact{Address: to.Address})
	refused(t, a, backend.Contact{Key: to.Key})
}

func dialContext(t *testing.T, network Network) {
	a := network()
	Listen(t, a, Anyone, Echo)
	to := Listen(t, network(), Anyone, Echo)
	ctx, cancel := context.WithCancel(t.Context())
	s, err := a.Dial(ctx, to)
	cancel()
	if err != nil {
		t.Fatal(err)
	}
	if _, err := a.Dial(ctx, to); !errors.Is(err, context.Canceled) {
		t.Errorf("Dial with an ended context: %v", err)
	}
	Send(t, s, "hello")
	Expect(t, s, "hello")
}

func serveReturns(t *testing.T, network Network) {
	a := network()
	Listen(t, a, Anyone, Echo)
	served := make(chan io.ReadWriteCloser, 1)
	s := Dial(t, a, Listen(t, network(), Anyone, func(_ string, s io.ReadWriteCloser) {
		_, _ = io.ReadFull(s, make([]byte, 1))
		served <- s
	}))
	Send(t, s, "x")
	ExpectEnd(t, s)
	if _, err := (<-served).Write([]byte("x")); err == nil {
		t.Error("a write succeeded after serve returned")
	}
}

func closeStream(t *testing.T, network Network) {
	BothWays(t, network, func(this, other io.ReadWriteCloser) {
		var wg sync.WaitGroup
		wg.Go(func() { ExpectEnd(t, this) })
		wg.Go(func() { ExpectEnd(t, other) })
		wg.Go(func() { this.Close() })
		this.Close()
		wg.Wait()
		ExpectEnd(t, this)
		if _, err := this.Write([]byte("x")); err == nil {
			t.Error("a write succeeded after Close")
		}
		for err := error(nil); err == nil; {
			_, err = other.Write([]byte("x"))
		}
	})
}

// The contract does not promise this, but it holds on a quiet stream and a sound network.
func lastWrite(t *testing.T, network Network) {
	BothWays(t, network, func(this, other io.ReadWriteCloser) {
		Send(t, this, "goodbye")
		this.Close()
		Expect(t, other, "goodbye")
		ExpectEnd(t, other)
	})
}

func closePeers(t *testing.T, network Network) {
	var returned atomic.Bool
	a, b := network(), network()
	contactA := Listen(t, a, Anyone, func(key string, s io.ReadWriteCloser) {
		Echo(key, s)
		returned.Store(true)
	})
	contactB := Listen(t, b, Anyone, Echo)
	in, out := Dial(t, b, contactA), Dial(t, a, contactB)
	Send(t, in, "hello")
	Expect(t, in, "hello")
	a.Close()
	if !returned.Load() {
		t.Error("Close returned before serve")
	}
	ExpectEnd(t, in)
	ExpectEnd(t, out)
	refused(t, a, contactB)
	refused(t, b, contactA)
}

func closeRace(t *testing.T, network Network) {
	for i := range 10 {
		pair := []backend.Peers{network(), network()}
		Listen(t, pair[0], Anyone, Echo)
		to := Listen(t, pair[1], Anyone, Echo)
		dialed := make(chan struct{}, 4)
		var wg sync.WaitGroup
		for range cap(dialed) {
			wg.Go(func() {
				s, err := pair[0].Dial(context.Background(), to)
				dialed <- struct{}{}
				if err == nil {
					ExpectEnd(t, s)
				}
			})
		}
		<-dialed
		pair[i%2].Close()
		wg.Wait()
	}
}

func misuse(t *testing.T, network Network) {
	a, b := network(), network()
	to := Listen(t, b, Anyone, Echo)
	if _, err := b.Listen(Anyone, Echo); err == nil {
		t.Error("a second Listen succeeded")
	}
	refused(t, a, to)
	a.Close()
	if _, err := a.Listen(Anyone, Echo); err == nil {
		t.Error("Listen succeeded after Close")
	}
}
