// Package backend is the contract between a Manager and whatever runs its pods.
//
// The Manager decides and a backend obeys: pooling, retry, reaping, clean-up and adoption
// are not a backend's business. A backend starts and stops pods, stores a [Record] with each
// and a [Heartbeat] for each instance, and reports changes. Package backendtest checks a
// backend against this contract.
package backend

import (
	"context"
	"errors"
	"time"
)

// Errors that tell the Manager what surely happened. Wrap them to add detail. Any other error
// from a write means that it may or may not have taken effect, now or a little later.
var (
	// ErrNotFound means that the pod or heartbeat does not exist. Nothing was changed.
	ErrNotFound = errors.New("not found")
	// ErrConflict means that the call's condition does not hold. Nothing was changed.
	ErrConflict = errors.New("conflict")
	// ErrRefused means that the call was understood and turned down, for example by a quota,
	// an admission rule or a missing permission. Nothing was changed.
	ErrRefused = errors.New("refused")
)

// A Backend runs pods. The interface will not gain methods; its structs may gain fields, so
// build them with field names.
//
// Every method is safe for concurrent use and returns soon after its context ends. Several
// instances and scopes may share what a backend manages. No call sees or changes anything
// outside its scope, or anything that the backend did not create.
//
// The Manager validates what it passes. Scopes, instance ids and pod names are DNS labels
// (RFC 1035) of at most 63 characters. Environment, function and version names are any valid
// UTF-8 of at most 1024 bytes, without control characters.
type Backend interface {
	// Fingerprint checks a template and returns at most 63 letters and digits that identify
	// it. Equal templates have equal fingerprints in every process and every release, and
	// templates that make different pods have different ones. It does no I/O. The error for
	// a bad template names the field.
	Fingerprint(template any) (string, error)

	// CreatePod starts a pod and stores its record. It returns once the request is stored;
	// Watch reports the pod's progress. If the scope has a pod of that name already, it does
	// nothing and returns nil. It does not change the template.
	//
	// The owner has made its heartbeat. If that has since been deleted, the backend may
	// return an error or remove the pod by itself.
	CreatePod(context.Context, CreateRequest) error

	// UpdatePod replaces a pod's record if the condition holds, atomically, and returns the
	// pod's status as of that write. If the record equals the new one already, it succeeds
	// whatever the condition, so that a call whose reply was lost can be repeated.
	// Otherwise it returns ErrConflict, or ErrNotFound. For a pod that is being deleted it
	// returns ErrNotFound or a status with that phase.
	//
	// A cold start waits for this call, so it should cost one round trip.
	UpdatePod(context.Context, UpdateRequest) (Status, error)

	// DeletePod deletes a pod, and all that was made for it, if the condition holds,
	// atomically. Otherwise it returns ErrConflict, or ErrNotFound. After nil, the pod goes
	// away with no further call. The pod runs no request, so it needs little time to stop, even if
	// someone else has begun to delete it and has given it more.
	DeletePod(context.Context, DeleteRequest) error

	// Watch reports the scope's pods and heartbeats to w: first all that exist, in a state
	// no older than the call, then w.Synced, then every change. It may lag, repeat a state,
	// or skip one that has been replaced, but it never goes back in one object's history.
	// It promises no order between objects. It may call w from several goroutines, one at a
	// time for any one object.
	//
	// Watch blocks until ctx ends or it can no longer keep those promises, and then returns
	// the cause, never nil. It does not call w or leave a goroutine after that. The Manager
	// calls it again and works out what it missed. A cause that will not pass by itself,
	// such as a missing permission, wraps ErrRefused.
	Watch(ctx context.Context, scope string, w Watcher) error

	// CreateHeartbeat stores a new instance's heartbeat. If it exists already, it does
	// nothing and returns nil. It is an instance's first call, so it is the place to check
	// permissions and return ErrRefused.
	CreateHeartbeat(context.Context, Heartbeat) error

	// RenewHeartbeat replaces the stored heartbeat, atomically, unless that is marked dead
	// (ErrConflict) or missing (ErrNotFound). It never creates one. An instance marks
	// itself dead by renewing with Dead set.
	RenewHeartbeat(context.Context, Heartbeat) error

	// MarkDead sets Dead in the stored heartbeat of the given scope and instance, and changes
	// nothing else, if its Beat still equals the given one, atomically. If it is dead already,
	// MarkDead returns nil whatever the Beat. Otherwise it returns ErrConflict, or ErrNotFound.
	// The answer comes from the store, never from a cache.
	MarkDead(context.Context, Heartbeat) error

	// DeleteHeartbeat removes the heartbeat of the given scope and instance. While the
	// instance owns a pod that is not being deleted, it returns ErrConflict instead; that
	// answer comes from the store, never from a cache. A missing heartbeat is ErrNotFound.
	DeleteHeartbeat(context.Context, Heartbeat) error
}

// A CreateRequest asks for one new pod.
type CreateRequest struct {
	// Scope and Name identify the pod. A name is never used twice.
	Scope, Name string
	// Template has passed Fingerprint.
	Template any
	// Record is stored with the pod from the first moment that it exists.
	Record Record
	// MaxFunctionTimeout is the longest that a request to the pod may need. If someone else deletes
	// the pod, it should get that long to stop.
	MaxFunctionTimeout time.Duration
	// Placement, if set, is for a backend that has [Nodes].
	Placement *Placement
}

// An UpdateRequest replaces a pod's record.
type UpdateRequest struct {
	// Scope and Name identify the pod.
	Scope, Name string
	// If is what the stored record must say.
	If Condition
	// Record is the new record. Its Owner differs from the old one when a pod is adopted.
	// Its Environment and Fingerprint never differ.
	Record Record
}

// A DeleteRequest deletes a pod.
type DeleteRequest struct {
	// Scope and Name identify the pod.
	Scope, Name string
	// If is what the stored record must say.
	If Condition
}

// A Condition keeps a late instance from harming a pod that has moved on.
type Condition struct {
	// Owner must equal the record's.
	Owner string
	// State must equal the record's. Empty matches any state.
	State State
}

// Holds reports whether r meets the condition.
func (c Condition) Holds(r Record) bool {
	return c.Owner == r.Owner && (c.State == "" || c.State == r.State)
}

// A Watcher receives what [Backend.Watch] sees. Every function is set, and returns quickly.
// A backend must not hold a lock that its other methods need while it calls one.
type Watcher struct {
	// Pod reports a pod's current status.
	Pod func(Status)
	// PodGone reports that a pod no longer exists, or has left the scope.
	PodGone func(name string)
	// Heartbeat reports a heartbeat's current value, the caller's own included.
	Heartbeat func(Heartbeat)
	// HeartbeatGone reports that an instance's heartbeat no longer exists.
	HeartbeatGone func(instance string)
	// Synced reports, once in each Watch call, that all that existed at its start has been reported.
	Synced func()
}

// A Heartbeat is an instance's proof of life. A backend stores every field exactly.
type Heartbeat struct {
	// Scope and Instance identify the heartbeat. An instance id is never used twice.
	Scope, Instance string
	// Beat changes with every renewal. It is at least 1, and it is not a time.
	Beat int64
	// Dead says that the instance has closed or was given up on. It is never unset.
	Dead bool
	// Details is the Manager's own: at most 4 KiB of UTF-8 that the backend does not read.
	Details string
}
