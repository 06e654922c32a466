package sidecar

import (
	"net"
	"net/http"

	"github.com/poolmgr/poolmgr/internal/specialize"
)

// eventsAddress is fixed in Fission's images.
const eventsAddress = "127.0.0.1:8000"

// listenForEvents answers the calls that Fission's images make when their first WebSocket opens and
// when the last has closed, for the rest of the process's life. A call that fails breaks the
// WebSocket. Nothing more is done about them, since a WebSocket's lease keeps its pod.
func (h *Handler) listenForEvents() error {
	listen := h.Listen
	if listen == nil {
		listen = net.Listen
	}
	listener, err := listen("tcp", eventsAddress)
	if err != nil {
		// The next pod would have the same port in use.
		return specialize.BadFunction.Errorf("Code.WebSocketEvents needs a port that is free: %w", err)
	}
	server := &http.Server{ReadTimeout: greetingTimeout, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/wsevent/start" && r.URL.Path != "/wsevent/end" {
			http.NotFound(w, r)
		}
	})}
	server.SetKeepAlivesEnabled(false)
	go func() { _ = server.Serve(listener) }()
	return nil
}
