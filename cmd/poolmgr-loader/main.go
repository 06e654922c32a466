// Command poolmgr-loader is the sidecar that package loader talks to. It shares folders with a
// runtime, puts one function's code and files there, and tells the runtime to load it. When the
// pod is deleted, it holds up the preStop hooks until the function's requests have ended.
//
// It obeys only a caller that shows the token in $POOLMGR_TOKEN, and loads only once. The flags are:
//
//	-listen   address to serve on (default :8889)
//	-runtime  address of the runtime (default 127.0.0.1:8888)
//	-code     folder for code (default /userfunc)
//	-secrets  folder for secret files (default /secrets)
//	-configs  folder for configuration files (default /configs)
//
// The runtime must see the folders at the same paths. For a function with Code.WebSocketEvents, the
// sidecar also listens on 127.0.0.1:8000.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/poolmgr/poolmgr/internal/install"
	"github.com/poolmgr/poolmgr/internal/sidecar"
)

func main() {
	h := &sidecar.Handler{Token: os.Getenv("POOLMGR_TOKEN"), Logger: slog.New(slog.NewTextHandler(os.Stderr, nil))}
	listen := flag.String("listen", ":8889", "`address` to serve on")
	flag.StringVar(&h.Runtime, "runtime", "127.0.0.1:8888", "`address` of the runtime")
	flag.StringVar(&h.Folders.Code, "code", "/userfunc", "`folder` for code")
	flag.StringVar(&h.Folders.Secrets, "secrets", "/secrets", "`folder` for secret files")
	flag.StringVar(&h.Folders.Configs, "configs", "/configs", "`folder` for configuration files")
	flag.Parse()

	clearUmask()
	if err := run(*listen, h); err != nil {
		fmt.Fprintln(os.Stderr, "poolmgr-loader:", err)
		os.Exit(1)
	}
}

func run(listen string, h *sidecar.Handler) error {
	if flag.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q", flag.Arg(0))
	}
	if h.Token == "" {
		return errors.New("POOLMGR_TOKEN is not set")
	}
	if _, _, err := net.SplitHostPort(h.Runtime); err != nil {
		return fmt.Errorf("-runtime: %w", err)
	}
	if err := prepare(&h.Folders); err != nil {
		return err
	}
	// The first process of a container ignores signals that it does not handle.
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	defer stop()
	// A caller whose machine died never hangs up. This ends its hold after 20 s.
	config := net.ListenConfig{KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: 5 * time.Second, Count: 3}}
	listener, err := config.Listen(ctx, "tcp", listen)
	if err != nil {
		return err
	}
	server := &http.Server{Handler: saveMemory(h), ReadHeaderTimeout: 5 * time.Second, MaxHeaderBytes: 4 << 10}
	server.SetKeepAlivesEnabled(false)
	// A load in progress is not waited for: its pod is going away.
	context.AfterFunc(ctx, func() { _ = server.Close() })
	h.Logger.Info("listening", "address", listener.Addr().String())
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// prepare makes the folders' paths absolute, and makes those that are missing.
func prepare(folders *install.Folders) (err error) {
	for _, folder := range []*string{&folders.Code, &folders.Secrets, &folders.Configs} {
		if *folder, err = filepath.Abs(*folder); err != nil {
			return err
		}
	}
	// A pod whose functions have no such files needs no such volumes. The first file reports it.
	_ = os.MkdirAll(folders.Secrets, 0o755)
	_ = os.MkdirAll(folders.Configs, 0o755)
	return os.MkdirAll(folders.Code, 0o777)
}
