package sidecar

import (
	"bufio"
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/poolmgr/poolmgr/internal/install"
	"github.com/poolmgr/poolmgr/internal/specialize"
)

// A Handler loads one function into the runtime beside it, and keeps the pod from stopping while
// that function has requests.
type Handler struct {
	// Token is what a caller must show. If it is empty, nobody is obeyed.
	Token string
	// Runtime is the runtime's address.
	Runtime string
	Folders install.Folders
	// Logger is required. It gets no secret and nothing that the runtime said.
	Logger *slog.Logger
	// Listen opens the port for WebSocket events. The default is net.Listen.
	Listen func(network, address string) (net.Listener, error)
	// Received, if set, is told the size of the code before that is unpacked. ctx is the request's.
	Received func(ctx context.Context, size int64)

	receiving sync.Mutex  // Guards the code folder until used is set.
	used      atomic.Bool // Set, under receiving, before anything is put in place.
	drain     drain
}

var (
	errUsed       = specialize.BadPod.Errorf("the sidecar has been used already")
	errStopping   = specialize.BadPod.Errorf("the pod is stopping")
	errNoFunction = specialize.BadPod.Errorf(noFunction)
)

func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	// The server waits for the body of a request that was refused, so a stranger could hold the
	// connection for ever. Refusals are not logged, or any pod could fill the log.
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(greetingTimeout))
	switch {
	case !h.authorized(r):
		reply(w, http.StatusUnauthorized, specialize.BadPod.Errorf("the sidecar refused the token"))
	case r.URL.Path == drainPath && r.Method == http.MethodGet:
		h.drain.serveHook(w, r)
	case r.URL.Path == holdPath && r.Method == http.MethodPost:
		h.drain.serveHold(w, r)
	case r.URL.Path != loadPath && r.URL.Path != envLoadPath || r.Method != http.MethodPost:
		reply(w, http.StatusNotFound, specialize.BadPod.Errorf("the sidecar does not know this call; update its image"))
	case h.drain.isStopping():
		reply(w, http.StatusConflict, errStopping)
	case h.used.Load():
		reply(w, http.StatusConflict, errUsed)
	default:
		h.serveLoad(w, r)
	}
}

func (h *Handler) authorized(r *http.Request) bool {
	// Comparing hashes hides the token's length too.
	got, want := sha256.Sum256([]byte(r.Header.Get("Authorization"))), sha256.Sum256([]byte("Bearer "+h.Token))
	return subtle.ConstantTimeCompare(got[:], want[:]) == 1 && h.Token != ""
}

func (h *Handler) serveLoad(w http.ResponseWriter, r *http.Request) {
	start := time.Now()
	runtime, err := specialize.Connect(r.Context(), h.Runtime)
	if err != nil {
		reply(w, http.StatusServiceUnavailable, err)
		return
	}
	defer runtime.Close()
	_ = http.NewResponseController(w).SetReadDeadline(time.Time{}) // The manager decides how long a load may take.
	if r.Header.Get("Expect") != "" {                              // A proxy may have answered that itself.
		w.Header().Set(readyHeader, "1")
		w.WriteHeader(http.StatusContinue)
	}

	req, err := h.install(r.Context(), bufio.NewReader(r.Body))
	// Answering a caller that is still sending could reset the connection and lose the answer.
	// And only at the body's end does the server begin to notice a caller that hangs up.
	_, _ = io.Copy(io.Discard, r.Body)
	if err == nil {
		err = runtime.Specialize(r.Context(), req)
	}
	if err = h.drain.endLoad(err); err != nil {
		if !errors.Is(err, errNoFunction) { // A Source that fails may do so every millisecond.
			h.Logger.Warn("load failed", "error", err.Error())
		}
		reply(w, http.StatusUnprocessableEntity, err)
		return
	}
	w.WriteHeader(http.StatusNoContent)
	_ = http.NewResponseController(w).Flush() // The cold start need not wait for the log.
	h.Logger.Info("loaded", "took", time.Since(start))
}

func (h *Handler) install(ctx context.Context, body *bufio.Reader) (specialize.Request, error) {
	m, err := readManifest(body)
	if err != nil {
		return specialize.Request{}, err
	}
	code, err := h.receive(ctx, m, body)
	if err != nil {
		return specialize.Request{}, err
	}
	if h.Received != nil {
		h.Received(ctx, code.Size())
	}
	req, err := code.Install(ctx)
	if err == nil && m.WebSocketEvents {
		err = h.listenForEvents()
	}
	return req, err
}

// receive succeeds once in the sidecar's life. Its failures leave the pod untouched.
func (h *Handler) receive(ctx context.Context, m *install.Manifest, payload io.Reader) (*install.Received, error) {
	h.receiving.Lock()
	defer h.receiving.Unlock()
	if h.used.Load() {
		return nil, errUsed
	}
	code, err := install.Receive(ctx, h.Folders, m, payload)
	h.used.Store(err == nil)
	return code, err
}

func readManifest(body *bufio.Reader) (*install.Manifest, error) {
	var line []byte
	for err := bufio.ErrBufferFull; err != nil; {
		if !errors.Is(err, bufio.ErrBufferFull) {
			return nil, errNoFunction
		}
		var part []byte
		part, err = body.ReadSlice('\n')
		if line = append(line, part...); len(line) > maxManifest {
			return nil, errors.New("the function's description is too long")
		}
	}
	var m install.Manifest
	if json.Unmarshal(line, &m) != nil { // Its error may quote the line.
		return nil, specialize.BadPod.Errorf("the sidecar cannot read the function's description")
	}
	return &m, m.Validate()
}

func reply(w http.ResponseWriter, status int, err error) {
	kind, output := specialize.Classify(err)
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(failure{Kind: kind, Message: err.Error(), Output: output})
}
