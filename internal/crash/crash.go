// Package crash lets package fake ask a Manager to crash. The request travels in the context of
// Close, so it passes through whatever a host has wrapped its Manager in, and adds nothing to the API.
package crash

import "context"

type key struct{}

// Context returns the context that makes a Close a crash.
func Context() context.Context { return context.WithValue(context.Background(), key{}, true) }

// Asked reports whether ctx comes from Context.
func Asked(ctx context.Context) bool { return ctx.Value(key{}) != nil }
