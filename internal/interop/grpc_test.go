package interop

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/fake"
	"github.com/poolmgr/poolmgr/proxy"
)

// A rig is a gRPC client, the proxy, and pods that are all one gRPC server.
type rig struct {
	pods            *fake.Backend
	manager         poolmgr.Manager
	direct, proxied *grpc.ClientConn
	arrived         chan context.Context // of each call, in the server
	results         chan proxy.Result
}

func newRig(t *testing.T, target proxy.Target) *rig {
	r := &rig{pods: fake.New(), arrived: make(chan context.Context, 100), results: make(chan proxy.Result, 100)}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	server := grpc.NewServer(grpc.ForceServerCodec(Text{}), grpc.UnknownServiceHandler(r.serve))
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	r.pods.SetAddresses(func(int) string { return listener.Addr().String() })
	r.manager = newManager(t, r.pods, loadNothing)
	front := newServer(t, &proxy.Handler{
		Manager:  r.manager,
		Route:    func(*http.Request) (proxy.Target, error) { return target, nil },
		OnResult: func(_ context.Context, result proxy.Result) { r.results <- result },
	})
	dial := func(address net.Addr) *grpc.ClientConn {
		conn, err := grpc.NewClient("passthrough:///"+address.String(), grpc.WithNoProxy(), grpc.WithAuthority("functions"),
			grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.ForceCodec(Text{})))
		check(t, err)
		t.Cleanup(func() { conn.Close() })
		return conn
	}
	r.direct, r.proxied = dial(listener.Addr()), dial(front.Listener.Addr())
	return r
}

// serve takes each message as an order. It echoes those that it does not know.
func (r *rig) serve(_ any, s grpc.ServerStream) error {
	r.arrived <- s.Context()
	for count := 0; ; count++ {
		var order string
		err := s.RecvMsg(&order)
		switch {
		case err == io.EOF:
			s.SetTrailer(metadata.Pairs("count", fmt.Sprint(count), "raw-bin", "\x00\xff"))
			return nil
		case err != nil:
		case order == "fail":
			s.SetTrailer(metadata.Pairs("why", "asked to"))
			err = status.Error(codes.FailedPrecondition, "100% déjà vu")
		case order == "hang":
			<-s.Context().Done()
			err = status.FromContextError(s.Context().Err()).Err()
		case order == "quiet":
		case order == "head":
			in, _ := metadata.FromIncomingContext(s.Context())
			err = s.SendHeader(metadata.Pairs("saw", fmt.Sprintf("%q%q%q", in["a"], in["a-bin"], in[":authority"])))
		case order == "many":
			for i := 0; i < 100 && err == nil; i++ {
				err = s.SendMsg(fmt.Sprint(i))
			}
		default:
			err = s.SendMsg(order)
		}
		if err != nil {
			return err
		}
	}
}

func open(t *testing.T, ctx context.Context, conn *grpc.ClientConn, orders ...string) grpc.ClientStream {
	s, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/test.Service/Call")
	check(t, err)
	for _, order := range orders {
		if err := s.SendMsg(order); err != io.EOF { // which says to ask RecvMsg
			check(t, err)
		}
	}
	return s
}

func expectCode(t *testing.T, err error, want codes.Code) {
	t.Helper()
	if status.Code(err) != want {
		t.Fatalf("the call ended with %v; want %v", err, want)
	}
}

func (r *rig) stats() poolmgr.EnvironmentStats { return r.manager.Stats().Environments[0] }

func TestACallThroughTheProxyIsLikeADirectOne(t *testing.T) {
	r := newRig(t, proxy.Target{Function: hello})
	ctx := metadata.AppendToOutgoingContext(t.Context(), "a", "1", "a", "2", "a-bin", "\x00\xff")
	compare := func(name string, see func(*grpc.ClientConn) []any) {
		if diff := cmp.Diff(see(r.direct), see(r.proxied)); diff != "" {
			t.Errorf("%s (-direct +proxied):\n%.2000s", name, diff)
		}
		if got := receive(t, r.results); got.Outcome != proxy.OutcomeOK || r.stats().Leases != 0 {
			t.Errorf("%s ended with %+v, and %d leases", name, got, r.stats().Leases)
		}
	}
	for name, order := range map[string]string{"unary": "hi", "empty": "", "large": strings.Repeat("x", 3<<20), "only a status": "fail"} {
		compare(name, func(conn *grpc.ClientConn) []any {
			var reply string
			var header, trailer metadata.MD
			err := conn.Invoke(ctx, "/test.Service/Call", order, &reply, grpc.Header(&header), grpc.Trailer(&trailer))
			return []any{reply, header, trailer, fmt.Sprint(err)}
		})
	}
	for name, orders := range map[string][]string{
		"no message": nil, "metadata": {"head"}, "server stream": {"many"}, "client stream": {"quiet", "quiet", "sum"}, "failure midway": {"one", "fail"},
	} {
		compare(name, func(conn *grpc.ClientConn) (seen []any) {
			s := open(t, ctx, conn, orders...)
			check(t, s.CloseSend())
			for {
				var reply string
				if err := s.RecvMsg(&reply); err != nil {
					header, _ := s.Header()
					return append(seen, header, s.Trailer(), err.Error())
				}
				seen = append(seen, reply)
			}
		})
	}
}

func TestAStreamGoesBothWaysAtOnceAndEndsWhenTheServerDoes(t *testing.T) {
	r := newRig(t, proxy.Target{Function: hello})
	s := open(t, t.Context(), r.proxied, "head")
	if header, err := s.Header(); err != nil || len(header["saw"]) != 1 {
		t.Fatalf("the head was %v, %v", header, err)
	}
	for _, message := range []string{"one", "two"} {
		var reply string
		check(t, s.SendMsg(message))
		if check(t, s.RecvMsg(&reply)); reply != message {
			t.Errorf("%q came back as %q", message, reply)
		}
	}
	check(t, s.SendMsg("fail"))
	expectCode(t, s.RecvMsg(new(string)), codes.FailedPrecondition)
}

func TestEachCallOfOneConnectionIsALease(t *testing.T) {
	fn := hello
	fn.Concurrency, fn.MaxPods = 3, 1
	r := newRig(t, proxy.Target{Function: fn})
	var streams []grpc.ClientStream
	for range 5 {
		streams = append(streams, open(t, t.Context(), r.proxied))
	}
	eventually(t, "three leases and two waiters", func() bool { s := r.stats(); return s.Leases == 3 && s.Waiters == 2 && len(r.arrived) == 3 })
	var all sync.WaitGroup
	for _, s := range streams {
		check(t, s.CloseSend())
		all.Go(func() {
			if err := s.RecvMsg(new(string)); err != io.EOF {
				t.Errorf("a call ended with %v", err)
			}
		})
	}
	if all.Wait(); r.stats().Leases != 0 {
		t.Errorf("%d leases are left", r.stats().Leases)
	}
}

func TestACancelledCallEndsInTheServerAndFreesItsPlace(t *testing.T) {
	fn := hello
	fn.Concurrency, fn.MaxPods = 1, 1
	r := newRig(t, proxy.Target{Function: fn})
	for _, orders := range [][]string{{"hang"}, {"head", "hang"}} {
		ctx, cancel := context.WithCancel(t.Context())
		s := open(t, ctx, r.proxied, orders...)
		check(t, s.CloseSend())
		served := receive(t, r.arrived)
		if len(orders) > 1 {
			_, _ = s.Header()
		}
		cancel()
		receive(t, served.Done())
		if got := receive(t, r.results); got.Outcome != proxy.OutcomeCanceled || r.stats().Leases != 0 {
			t.Errorf("%q ended with %+v, and %d leases", orders, got, r.stats().Leases)
		}
	}
}

func TestTheServerIsToldWhatIsLeftOfTheDeadline(t *testing.T) {
	fn := hello
	fn.Concurrency, fn.MaxPods = 1, 1
	r := newRig(t, proxy.Target{Function: fn})
	lease, err := r.manager.Acquire(t.Context(), fn)
	check(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	open(t, ctx, r.proxied)
	eventually(t, "the call to wait", func() bool { return r.stats().Waiters == 1 })
	queued := time.Now()
	time.Sleep(200 * time.Millisecond)
	waited := time.Since(queued)
	lease.Release()
	served := receive(t, r.arrived)
	deadline, ok := served.Deadline()
	clients, _ := ctx.Deadline()
	if left := time.Until(deadline); !ok || left > time.Minute-waited+time.Microsecond || deadline.Before(clients) {
		t.Errorf("of a minute, the server has %v after a wait of %v", left, waited)
	}
}

func TestACallPastItsDeadlineSaysSo(t *testing.T) {
	r := newRig(t, proxy.Target{Function: hello})
	for _, orders := range [][]string{{"hang"}, {"head", "hang"}} {
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		s, err := r.proxied.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true}, "/test.Service/Call")
		if err == nil {
			for _, order := range orders {
				_ = s.SendMsg(order)
			}
			err = s.RecvMsg(new(string))
		}
		expectCode(t, err, codes.DeadlineExceeded)
	}
	eventually(t, "the leases to end", func() bool { return r.stats().Leases == 0 })
}

func TestTheProxysOwnFailuresAreGRPCStatuses(t *testing.T) {
	for name, c := range map[string]struct {
		target proxy.Target
		method string
		want   codes.Code
	}{
		"the guard":           {proxy.Target{Function: hello}, "/v2/specialize", codes.Unimplemented},
		"the guard, stripped": {proxy.Target{Function: hello, StripPrefix: "/test.Service"}, "/test.Service/Specialize", codes.Unimplemented},
		"no such environment": {proxy.Target{Function: poolmgr.Function{Name: "f", Environment: "none"}}, "/test.Service/Call", codes.Unimplemented},
		"the timeout":         {proxy.Target{Function: hello, Timeout: 20 * time.Millisecond}, "/test.Service/Call", codes.DeadlineExceeded},
		"silence":             {proxy.Target{Function: hello, Timeout: -1, StreamIdleTimeout: 20 * time.Millisecond}, "/test.Service/Call", codes.DeadlineExceeded},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, c.target)
			expectCode(t, r.proxied.Invoke(t.Context(), c.method, "hang", new(string)), c.want)
			if c.want == codes.Unimplemented && len(r.pods.Pods()) > 0 {
				t.Error("a pod was spent")
			}
		})
	}
}

func TestAStreamWhosePodIsLostIsUnavailableAndNotSentAgain(t *testing.T) {
	r := newRig(t, proxy.Target{Function: hello})
	s := open(t, t.Context(), r.proxied, "hi")
	check(t, s.RecvMsg(new(string)))
	r.pods.Remove(r.pods.Pods()[0].Name)
	if expectCode(t, s.RecvMsg(new(string)), codes.Unavailable); len(r.arrived) != 1 {
		t.Errorf("the call arrived %d times", len(r.arrived))
	}
}

func TestAStreamOutlivesTheTimeoutOnceItHasBegun(t *testing.T) {
	for timeout := 20 * time.Millisecond; timeout < patience; timeout *= 2 { // the shortest within which this machine begins
		s := open(t, t.Context(), newRig(t, proxy.Target{Function: hello, Timeout: timeout}).proxied, "hi")
		if s.RecvMsg(new(string)) == nil {
			time.Sleep(2 * timeout)
			check(t, s.SendMsg("still there"))
			check(t, s.RecvMsg(new(string)))
			return
		}
	}
	t.Fatal("the stream never began")
}
