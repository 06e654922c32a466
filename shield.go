package poolmgr

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"time"
)

// shield calls the host's code, and keeps the Manager from harm if that panics, returns an error
// that would, or ignores the context.
func shield[T any](ctx context.Context, who string, call func() (T, error)) (T, error) {
	type outcome struct {
		value T
		err   error
	}
	result := make(chan outcome, 1)
	go func() {
		o := outcome{err: errors.New(who + " ended its goroutine")}
		defer func() {
			if value := recover(); value != nil {
				o.err = fmt.Errorf("%s or its error panicked: %v\n%s", who, value, debug.Stack())
			}
			result <- o
		}()
		if o.value, o.err = call(); o.err != nil && isNil(o.err) {
			o.err = fmt.Errorf("%s returned a nil %T as its error; return a plain nil for success", who, o.err)
		} else if o.err != nil {
			_, _ = o.err.Error(), errors.Is(o.err, errUnwanted) // runs every method that the Manager will
		}
	}()
	select {
	case o := <-result:
		if o.err == nil || ctx.Err() == nil {
			return o.value, o.err
		}
	case <-ctx.Done():
		select {
		case <-result:
		case <-time.After(100 * time.Millisecond): // it is left to itself
		}
	}
	var none T
	return none, context.Cause(ctx)
}
