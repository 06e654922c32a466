package fake_test

import (
	"context"
	"errors"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
	"github.com/poolmgr/poolmgr/internal/peerstest"
)

func TestPeersConform(t *testing.T) {
	peerstest.Run(t, func(t *testing.T, check func(*testing.T, peerstest.Network)) {
		synctest.Test(t, func(t *testing.T) {
			b := fake.New()
			check(t, func() backend.Peers { return b.Connect().Peers() })
		})
	})
}

// A link is a stream that a has dialed to b.
type link struct {
	cluster   *fake.Backend
	a, b      *fake.Peers
	near, far io.ReadWriteCloser
	to        backend.Contact
}

func onLink(t *testing.T, test func(*testing.T, link)) {
	synctest.Test(t, func(t *testing.T) {
		l := link{cluster: fake.New()}
		l.a, l.b = l.cluster.Peers(), l.cluster.Peers()
		l.near, l.far, l.to = peerstest.Connect(t, l.a, l.b)
		test(t, l)
	})
}

// dialFails checks how long a dial with a timeout of a minute takes to fail.
func dialFails(t *testing.T, p *fake.Peers, to backend.Contact, after time.Duration) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	start := time.Now()
	_, err := p.Dial(ctx, to)
	if took := time.Since(start); err == nil || took != after || errors.Is(err, context.DeadlineExceeded) != (after == time.Minute) {
		t.Errorf("Dial: %v after %v, want an error after %v", err, took, after)
	}
}

func peersTake(t *testing.T, want time.Duration, do func()) {
	t.Helper()
	start := time.Now()
	do()
	if got := time.Since(start); got != want {
		t.Errorf("it took %v, want %v", got, want)
	}
}

func TestPeersDelaysAddUpAndKeepTheOrder(t *testing.T) {
	onLink(t, func(t *testing.T, l link) {
		l.a.SetDelay(time.Second)
		l.b.SetDelay(2 * time.Second)
		peersTake(t, 6*time.Second, func() { peerstest.Dial(t, l.a, l.to) })
		peerstest.Send(t, l.near, "slow")
		l.b.SetDelay(0)
		peerstest.Send(t, l.near, "fast")
		peerstest.Send(t, l.far, "back")
		peersTake(t, time.Second, func() { peerstest.Expect(t, l.near, "back") })
		peersTake(t, 2*time.Second, func() { peerstest.Expect(t, l.far, "slowfast") })
		l.near.Close()
		peersTake(t, time.Second, func() { peerstest.ExpectEnd(t, l.far) })
	})
}

func TestPeersCutsHoldBytesAndDialsUntilLifted(t *testing.T) {
	for name, cut := range map[string]func(link, bool){
		"the dialer":   func(l link, cut bool) { l.a.SetCut(cut) },
		"the listener": func(l link, cut bool) { l.b.SetCut(cut) },
		"the path":     func(l link, cut bool) { l.b.SetCutFrom(l.a, cut) },
	} {
		t.Run(name, func(t *testing.T) {
			onLink(t, func(t *testing.T, l link) {
				cutForAnHour := func() {
					cut(l, true)
					time.AfterFunc(time.Hour, func() { cut(l, false) })
				}
				peerstest.Send(t, l.near, "arrived")
				l.a.SetDelay(time.Second)
				peerstest.Send(t, l.near, "in flight")
				l.a.SetDelay(0)
				cutForAnHour()
				peerstest.Send(t, l.far, "held")
				peersTake(t, 0, func() { peerstest.Expect(t, l.far, "arrived") })
				peersTake(t, time.Hour, func() { peerstest.Expect(t, l.far, "in flight") })
				peersTake(t, 0, func() { peerstest.Expect(t, l.near, "held") })

				cutForAnHour()
				dialFails(t, l.a, l.to, time.Minute)
				peersTake(t, 59*time.Minute, func() { peerstest.Dial(t, l.a, l.to) })

				cutForAnHour()
				peerstest.Send(t, l.near, "lost")
				l.near.Close()
				peerstest.Send(t, l.far, "unaware")
				peersTake(t, time.Hour, func() { peerstest.ExpectEnd(t, l.far) })
			})
		})
	}
}

func TestPeersCutFromEachOtherStillReachAThird(t *testing.T) {
	onLink(t, func(t *testing.T, l link) {
		c := l.cluster.Peers()
		third := peerstest.Listen(t, c, peerstest.Anyone, peerstest.Echo)
		l.a.SetCutFrom(l.b, true)
		for _, s := range []io.ReadWriter{peerstest.Dial(t, l.a, third), peerstest.Dial(t, c, l.to)} {
			peerstest.Send(t, s, "hello")
			peerstest.Expect(t, s, "hello")
		}
		l.b.SetCutFrom(l.a, false)
		peerstest.Dial(t, l.a, l.to)
	})
}

func TestPeersCloseEndsADialThatHangs(t *testing.T) {
	onLink(t, func(t *testing.T, l link) {
		l.b.SetCut(true)
		time.AfterFunc(time.Second, l.a.Close)
		dialFails(t, l.a, l.to, time.Second)
	})
}

func TestPeersBrokenStreamsLoseTheirBytesAndCanBeDialedAgain(t *testing.T) {
	onLink(t, func(t *testing.T, l link) {
		peerstest.Send(t, l.near, "lost")
		time.AfterFunc(time.Second, l.b.BreakStreams)
		for _, s := range []io.ReadWriter{l.near, l.far} {
			if n, err := s.Read(make([]byte, 8)); n != 0 || err == nil || err == io.EOF {
				t.Errorf("Read = %d, %v", n, err)
			}
			if _, err := s.Write([]byte("x")); err == nil {
				t.Error("a write succeeded")
			}
		}
		peerstest.Dial(t, l.a, l.to)
	})
}

func TestPeersCrashForGood(t *testing.T) {
	onLink(t, func(t *testing.T, l link) {
		third := peerstest.Listen(t, l.cluster.Peers(), peerstest.Anyone, peerstest.Echo)
		l.b.SetDelay(time.Second)
		peerstest.Send(t, l.far, "lost")
		l.far.Close()
		l.b.Refuse()
		peerstest.ExpectEnd(t, l.near)
		dialFails(t, l.a, l.to, 0)
		dialFails(t, l.b, third, 0)
	})
}

func TestPeersOfAnotherClusterAreOutOfReach(t *testing.T) {
	onLink(t, func(t *testing.T, l link) {
		elsewhere := fake.New()
		p := elsewhere.Peers()
		peerstest.Listen(t, p, peerstest.Anyone, peerstest.Echo)
		peerstest.Listen(t, elsewhere.Peers(), peerstest.Anyone, peerstest.Echo)
		dialFails(t, p, l.to, 0)
	})
}
