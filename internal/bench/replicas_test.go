package bench

import (
	"bufio"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
	"github.com/poolmgr/poolmgr/internal/e2e"
	"github.com/poolmgr/poolmgr/internal/shard"
	"github.com/poolmgr/poolmgr/peers"
)

func onLoopback(b *testing.B) backend.Peers {
	p, err := peers.New(peers.Config{Listen: "127.0.0.1:0"})
	check(b, err)
	return p
}

// namesAt waits until two replicas share the shards, and returns what makes up names whose home is the first.
func namesAt(b *testing.B, home poolmgr.Manager, store backend.Backend, scope string) func() string {
	e2e.Wait(b, "the shards to settle", func() bool { return home.Stats().Shards == shard.Count/2 })
	stored, err := store.(backend.Replicated).ReadTable(b.Context(), scope)
	check(b, err)
	table, err := shard.Decode(stored.Revision, stored.Details)
	check(b, err)
	id := home.Stats().Instance
	return func() (name string) {
		for name == "" || table.Shards[shard.Of(name)].Holder != id {
			name = newName()
		}
		return name
	}
}

// roundTrips returns what sends a line of an ask's size over a stream of its own, and reads the echo.
func roundTrips(b *testing.B) func() {
	server, client := onLoopback(b), onLoopback(b)
	b.Cleanup(func() { client.Close(); server.Close() })
	anyone := func(string) bool { return true }
	contact, err := server.Listen(anyone, func(_ string, stream io.ReadWriteCloser) { _, _ = io.Copy(stream, stream) })
	check(b, err)
	_, err = client.Listen(anyone, func(string, io.ReadWriteCloser) {})
	check(b, err)
	stream, err := client.Dial(b.Context(), contact)
	check(b, err)
	line, echoes := []byte(strings.Repeat("x", 100)+"\n"), bufio.NewReader(stream)
	return func() {
		_, err := stream.Write(line)
		check(b, err)
		_, err = echoes.ReadSlice('\n')
		check(b, err)
	}
}

func BenchmarkBorrowing(b *testing.B) {
	const pairs, trips = 500_000, 1000
	cluster := fake.New()
	home := onFake(b, poolmgr.Config{Backend: cluster, Peers: onLoopback(b)})
	borrower := onFake(b, poolmgr.Config{Backend: cluster, Peers: onLoopback(b)})
	name := namesAt(b, home, cluster, "default")

	free := poolmgr.Function{Name: name(), Environment: "python"}
	pair := func(m poolmgr.Manager) func() float64 {
		use(b, m, free, 1)
		return func() float64 { return float64(timed(func() { use(b, m, free, pairs) })) / pairs }
	}
	each := alternate(21, pair(borrower), pair(home))
	atMost("A warm pair with no limit on a borrower, against the home", time.Duration(each[0]), time.Duration(each[1]), 1.5)

	limited, roundTrip := poolmgr.Function{Name: name(), Environment: "python", Concurrency: 1, MaxPods: 1}, roundTrips(b)
	median := func(sample func() time.Duration) func() float64 {
		return func() float64 {
			took := make(times, trips)
			for i := range took {
				took[i] = sample()
			}
			return float64(took.p50())
		}
	}
	each = alternate(21, median(func() time.Duration {
		began := time.Now()
		lease, err := borrower.Acquire(b.Context(), limited)
		check(b, err)
		defer lease.Release()
		return time.Since(began)
	}), median(func() time.Duration { return timed(roundTrip) }))
	atMost("`Acquire` with a limit on a borrower, against a bare round trip", time.Duration(each[0]), time.Duration(each[1]), 1.5)
}

func BenchmarkColdStartThroughABorrower(b *testing.B) {
	r := newRig(b, tiny)
	var borrowed, own times
	for len(own) < *samples {
		scope := newName()
		home := r.hostWith(3, poolmgr.Config{Backend: r.backend(false), Scope: scope, Peers: onLoopback(b)})
		borrower := r.hostWith(-1, poolmgr.Config{Backend: r.backend(false), Scope: scope, Peers: onLoopback(b)})
		name := namesAt(b, home, r.direct, scope)
		for range min(batch/2, *samples-len(own)) {
			home.rest()
			borrowed = append(borrowed, borrower.request(name()))
			home.rest()
			own = append(own, home.request(name()))
		}
		r.clear(borrower, home)
	}
	atMost("Cold start p50 through a borrower, tiny, against the home", borrowed.p50(), own.p50(), 1.3)
}
