package proxy

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// interruption says why the call's context ended. It wraps the context's error, errTimeout or errIdle.
func (c *call) interruption() error {
	err, cause := c.ctx.Err(), context.Cause(c.ctx)
	if cause == errTimeout || cause == errIdle || errors.Is(cause, err) {
		return cause
	}
	return fmt.Errorf("%w: %w", err, cause)
}

func (c *call) liftTimeout() {
	if c.timeout != nil {
		c.timeout.Stop()
	}
}

// watchIdleness starts Target.StreamIdleTimeout, or restarts it.
func (c *call) watchIdleness() {
	if limit := c.target.StreamIdleTimeout; limit > 0 {
		c.setIdle(time.AfterFunc(limit, func() { c.cancel(errIdle) }))
	}
}

func (c *call) setIdle(timer *time.Timer) {
	if old := c.idle.Swap(timer); old != nil {
		old.Stop()
	}
}

// moved notes that data has passed.
func (c *call) moved() {
	if timer := c.idle.Load(); timer != nil {
		timer.Reset(c.target.StreamIdleTimeout)
	}
}
