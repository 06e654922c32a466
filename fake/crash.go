package fake

import (
	"context"

	"github.com/poolmgr/poolmgr/internal/crash"
)

// Crash stops a Manager that runs on the fake as if its process had been killed. It writes nothing
// more and tells no replica, so its pods run on and its heartbeat stays, for another Manager to
// find. Its waiters and later calls get ErrClosed. Crash returns once it has no goroutine left, and
// it needs no Close.
//
// The argument is a poolmgr.Manager, or anything whose Close passes its context on to one.
func Crash(manager interface{ Close(context.Context) error }) {
	_ = manager.Close(crash.Context()) // its error tells of what a crash is meant to leave
}
