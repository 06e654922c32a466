package poolmgr

import (
	"context"
	"log/slog"
	"time"

	"github.com/poolmgr/poolmgr/internal/outbox"
	"github.com/poolmgr/poolmgr/internal/throttle"
)

// A reporter passes events and log records to the host, without waiting for it.
type reporter struct {
	cfg      *Config
	events   *outbox.Outbox[Event]
	logs     *outbox.Outbox[slog.Record]
	failures throttle.Throttle
}

func newReporter(cfg *Config) *reporter {
	return &reporter{
		cfg:    cfg,
		events: outbox.New(cfg.OnEvent),
		logs:   outbox.New(func(r slog.Record) { _ = cfg.Logger.Handler().Handle(context.Background(), r) }),
	}
}

func (r *reporter) emit(event Event) {
	if r.cfg.OnEvent != nil {
		r.events.Send(event)
	}
}

func (r *reporter) removed(e PodRemoved) {
	r.emit(e)
	r.log(slog.LevelDebug, "pod removed", "pod", e.Pod, "reason", e.Reason, "cause", e.Cause.Kind, "tenant", e.Tenant, "function", e.Function, "environment", e.Environment)
}

func (r *reporter) log(level slog.Level, message string, args ...any) {
	if r.cfg.Logger.Enabled(context.Background(), level) {
		record := slog.NewRecord(time.Now(), level, message, 0)
		record.Add(args...)
		r.logs.Send(record)
	}
}

// warn logs a failure in an environment, or in none. One that repeats there is logged ever more rarely.
func (r *reporter) warn(message, environment string, args ...any) {
	if count, ok := r.failures.Allow(message+"\n"+environment, time.Now()); ok {
		if environment != "" {
			args = append(args, "environment", environment)
		}
		r.log(slog.LevelWarn, message, append(args, "count", count)...)
	}
}

func (r *reporter) flush() {
	r.events.Flush(farewellPatience)
	r.logs.Flush(farewellPatience)
}
