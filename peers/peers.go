// Package peers connects the replicas of a host to each other, over the network.
//
// Give each Manager its own value from [New], as its Config.Peers. It needs only an address to
// listen on, which the other replicas must be allowed to reach.
//
// There are no certificates to set up. Each instance makes an Ed25519 key, which never leaves its
// memory, and the Manager publishes the key's fingerprint and an address in its heartbeat. Both
// ends of a connection check the other's fingerprint, in a TLS 1.3 handshake. So whoever can write
// the scope's heartbeats is trusted, and nobody else is. Names and dates play no part.
//
// Each stream is one full-duplex HTTP/2 request, on a connection of its own that uses no proxy.
//
// A stranger at the port is refused in the handshake, and nothing is logged. A connection has 10
// seconds to prove its key, and at most 256 may be trying. One more takes the place of the oldest
// from the address that has the most, so connections that say nothing cannot keep a peer out.
package peers

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/poolmgr/poolmgr/backend"
)

// Config says where an instance listens, and where others find it.
type Config struct {
	// Listen is the host:port to listen on, such as ":8082". Port 0 picks a free one. It is required.
	Listen string

	// Advertise is the host or host:port that other instances dial. A missing or zero port stands
	// for the one that is listened on.
	//
	// The default is Listen's host. If that is empty or a wildcard, it is one of this machine's
	// addresses: by preference on the default route's interface (on Linux), then IPv4, and
	// loopback only if there is no other. In a Kubernetes pod, that is the pod's address.
	Advertise string
}

// A channel is one instance's end of its connections to the others.
type channel struct {
	listen, advertise endpoint
	patience          time.Duration // how long a caller has to open its stream

	closing context.Context // ends with Close
	cancel  context.CancelFunc
	running sync.WaitGroup // the server, and each dial and stream

	mu          sync.Mutex       // guards all below, and orders additions to running before cancel
	certificate *tls.Certificate // set by Listen
}

// New checks the configuration. It binds and starts nothing, so an unused value needs no Close.
func New(c Config) (backend.Peers, error) {
	p := &channel{patience: 10 * time.Second}
	var err error
	if p.listen, err = parseListen(c.Listen); err != nil {
		return nil, fmt.Errorf(`peers: Config.Listen is %q: %w; want a host:port such as ":8082"`, c.Listen, err)
	}
	if p.advertise, err = parseAdvertise(c.Advertise); err != nil {
		return nil, fmt.Errorf(`peers: Config.Advertise is %q: %w; want a host or host:port that other instances can dial, such as "10.0.0.7:8082"`, c.Advertise, err)
	}
	p.closing, p.cancel = context.WithCancel(context.Background())
	return p, nil
}

// Listen implements [backend.Peers]. The contact's key is the SHA-256 hash of the Ed25519 public
// key, in hexadecimal. Known is asked about a key before the caller has proved that it holds it.
func (p *channel) Listen(known func(key string) bool, serve func(key string, stream io.ReadWriteCloser)) (backend.Contact, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.closing.Err() != nil:
		return backend.Contact{}, fmt.Errorf("peers: listen: %w", net.ErrClosed)
	case p.certificate != nil:
		return backend.Contact{}, errors.New("peers: Listen was called twice: call New once for each Manager")
	}
	certificate, key, err := newCertificate()
	if err != nil {
		return backend.Contact{}, fmt.Errorf("peers: make a key: %w", err)
	}
	listener, err := net.Listen("tcp", p.listen.String())
	if err != nil {
		return backend.Contact{}, fmt.Errorf("peers: %w", err)
	}
	published, err := publish(p.listen, p.advertise, listener.Addr().(*net.TCPAddr).AddrPort(), ownAddresses)
	if err != nil {
		listener.Close()
		return backend.Contact{}, fmt.Errorf("peers: find this machine's address: %w; set Config.Advertise", err)
	}
	p.certificate = certificate
	s := &server{tls: tlsConfig(certificate, known), serve: serve, patience: p.patience}
	p.running.Go(func() { s.run(p.closing, listener) })
	return backend.Contact{Address: published.String(), Key: key}, nil
}

// Dial implements [backend.Peers]. A stream's Write returns once it has flushed the bytes, so it
// blocks when the other end is a few megabytes behind. Its Close never waits for the other end.
func (p *channel) Dial(ctx context.Context, to backend.Contact) (io.ReadWriteCloser, error) {
	certificate, err := p.beginDial()
	if err != nil {
		return nil, fmt.Errorf("peers: dial %s: %w", to.Address, err)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(p.closing, func() { cancel(net.ErrClosed) })()

	s, err := dial(ctx, to.Address, tlsConfig(certificate, func(key string) bool { return key == to.Key }))
	if err != nil {
		p.running.Done()
		return nil, fmt.Errorf("peers: dial %s: %w", to.Address, err)
	}
	go func() {
		defer p.running.Done()
		select {
		case <-p.closing.Done():
		case <-s.closed:
		}
		s.Close()
	}()
	return s, nil
}

// beginDial counts a dial as running, unless it returns an error.
func (p *channel) beginDial() (*tls.Certificate, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.closing.Err() != nil:
		return nil, net.ErrClosed
	case p.certificate == nil:
		return nil, errors.New("call Listen first")
	}
	p.running.Add(1)
	return p.certificate, nil
}

// Close implements [backend.Peers]. It may be repeated.
func (p *channel) Close() {
	p.mu.Lock()
	p.cancel()
	p.mu.Unlock()
	p.running.Wait()
}
