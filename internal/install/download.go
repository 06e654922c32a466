package install

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/poolmgr/poolmgr/internal/specialize"
)

const (
	maxRedirects = 10
	// stallTimeout is how long the code store may send nothing.
	stallTimeout = 10 * time.Second
	// defaultTimeLeft bounds the waits that a store asks for, in a load that states no time.
	defaultTimeLeft = 2 * time.Minute
)

// retryDelays pace the attempts on a store that is away. The Manager retries too, but within
// milliseconds and with a new call to the Source each time.
var retryDelays = [...]time.Duration{50 * time.Millisecond, 200 * time.Millisecond}

var (
	errRedirects = fmt.Errorf("more than %d redirects", maxRedirects)
	errRedirect  = errors.New("a redirect does not lead to an http or https URL")
	errStalled   = fmt.Errorf("the store sent nothing for %v", stallTimeout)
)

var client = &http.Client{
	Transport: &http.Transport{
		// Unlike a pod, a store may be outside the network, and reachable only through a proxy.
		Proxy:                  http.ProxyFromEnvironment,
		DisableKeepAlives:      true,
		DisableCompression:     true, // The SHA-256 is that of the bytes as they are stored.
		MaxResponseHeaderBytes: 64 << 10,
		Protocols:              onlyHTTP1(),
	},
	CheckRedirect: func(req *http.Request, via []*http.Request) error {
		req.Header.Del("Referer") // It would give the signed query to the next host.
		if len(via) > maxRedirects {
			return errRedirects
		}
		if !isWeb(req.URL) {
			return errRedirect
		}
		return nil
	},
}

// onlyHTTP1 rules out HTTP/2, which buffers megabytes of a download in memory.
func onlyHTTP1() *http.Protocols {
	var p http.Protocols
	p.SetHTTP1(true)
	return &p
}

// PublicURL returns a URL without the parts that may be secret: user, query and fragment.
func PublicURL(raw string) string {
	u, err := url.Parse(raw)
	if err != nil || !isWeb(u) {
		return "(invalid URL)"
	}
	return (&url.URL{Scheme: u.Scheme, Host: u.Host, Path: u.Path}).String()
}

// download passes the code at the manifest's URL to save, once for each attempt.
func download(ctx context.Context, m *Manifest, save func(io.Reader) error) error {
	deadline := time.Now().Add(cmp.Or(m.TimeLeft, defaultTimeLeft))
	err := persist(ctx, deadline, func() error { return get(ctx, m, "identity", save) })
	// Some stores inflate what they hold as gzip, unless that is accepted. But others would then
	// deflate what they hold plain, so it is accepted only now.
	if errors.Is(err, errChecksum) {
		again := persist(ctx, deadline, func() error { return get(ctx, m, "gzip", save) })
		if kind, _ := specialize.Classify(again); again == nil || kind != specialize.BadFunction {
			err = again
		}
	}
	if err != nil {
		return fmt.Errorf("downloading %.300s: %w", PublicURL(m.URL), err)
	}
	return nil
}

// persist tries again while the store is away: a few times, and as often as it names a wait.
func persist(ctx context.Context, deadline time.Time, try func() error) error {
	for delays := retryDelays[:]; ; {
		err := try()
		if kind, _ := specialize.Classify(err); kind != specialize.NotStarted {
			return err
		}
		var wait time.Duration
		if answer, ok := errors.AsType[refusal](err); ok && answer.wait > 0 {
			if wait = answer.wait; wait >= time.Until(deadline) { // Not NotStarted, or the Manager would ask again at once.
				return specialize.BadFunction.Errorf("%w, and asks for a wait of %v, which is more than the load has left", answer, wait)
			}
		} else if len(delays) > 0 {
			wait, delays = delays[0], delays[1:]
		} else {
			return err
		}
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// A refusal is an answer other than 200. It leaves out the store's own words, which often repeat the signature.
type refusal struct {
	status int
	wait   time.Duration
}

func (r refusal) Error() string {
	return fmt.Sprintf("the store answered %d %s", r.status, http.StatusText(r.status))
}

// retryAfter returns the wait that an answer asks for. A date is by the store's clock.
func retryAfter(h http.Header) time.Duration {
	at, err := http.ParseTime(h.Get("Retry-After"))
	if err != nil {
		seconds, _ := strconv.ParseUint(h.Get("Retry-After"), 10, 32) // Zero if it is no number.
		return time.Duration(seconds) * time.Second
	}
	if now, err := http.ParseTime(h.Get("Date")); err == nil {
		return at.Sub(now)
	}
	return time.Until(at)
}

func get(parent context.Context, m *Manifest, encoding string, save func(io.Reader) error) error {
	ctx, cancel := context.WithCancel(parent)
	defer cancel()
	stall := time.AfterFunc(stallTimeout, cancel)
	defer stall.Stop()

	err := exchange(ctx, m, encoding, func(body io.Reader) error { return save(&meter{body, m, stall, m.maxBytes()}) })
	if _, known := errors.AsType[*specialize.Error](err); err == nil || known {
		return err
	}
	switch {
	case parent.Err() != nil:
		return parent.Err()
	case ctx.Err() != nil:
		return specialize.NotStarted.Errorf("%w", errStalled)
	}
	return explain(err)
}

func exchange(ctx context.Context, m *Manifest, encoding string, save func(io.Reader) error) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, m.URL, nil)
	if err != nil {
		return err
	}
	req.Header.Set("Accept-Encoding", encoding)
	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if status := resp.StatusCode; status != http.StatusOK {
		kind := specialize.BadFunction
		if status >= 500 && status != http.StatusNotImplemented || status == http.StatusRequestTimeout || status == http.StatusTooManyRequests {
			kind = specialize.NotStarted
		}
		return kind.Errorf("%w", refusal{status, retryAfter(resp.Header)})
	}
	if resp.ContentLength > m.maxBytes() {
		return specialize.BadFunction.Errorf("%w", m.tooLarge())
	}
	return save(resp.Body)
}

// explain turns an error of net/http into one that is safe to show. Those quote URLs and headers
// in many places, so only causes that are known to hold neither are passed on.
func explain(err error) error {
	if cause, ok := errors.AsType[*net.DNSError](err); ok && cause.IsNotFound {
		return cause
	}
	if cause, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return cause
	}
	for _, cause := range []error{errRedirects, errRedirect, http.ErrSchemeMismatch} {
		if errors.Is(err, cause) {
			return cause
		}
	}
	if cause, ok := errors.AsType[*net.OpError](err); ok {
		if cause.Op == "remote error" { // The store turned the TLS handshake down.
			return cause
		}
		return specialize.NotStarted.Errorf("%w", cause)
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return specialize.NotStarted.Errorf("the store closed the connection early")
	}
	return errors.New("the store's answer is not valid HTTP, or redirects to an invalid URL")
}

// A meter holds a download to the size limit, and puts off its stall timer while bytes arrive.
type meter struct {
	r     io.Reader
	m     *Manifest
	stall *time.Timer
	room  int64
}

func (m *meter) Read(p []byte) (int, error) {
	n, err := m.r.Read(p)
	m.stall.Reset(stallTimeout)
	if m.room -= int64(n); m.room < 0 {
		return 0, specialize.BadFunction.Errorf("%w", m.m.tooLarge())
	}
	return n, err
}
