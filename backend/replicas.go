package backend

import (
	"context"
	"io"
)

// Replicated is the optional part of a [Backend] that replicas need to act as one Manager. Package
// backendtest checks it in a backend that has it. What the Backend's comment says of every method
// holds for these too.
type Replicated interface {
	// ReadTable returns the scope's table from the store, never from a cache. If there is none,
	// its Revision is zero.
	ReadTable(ctx context.Context, scope string) (Table, error)

	// ReplaceTable stores the table if the stored one's Revision is exactly one less, atomically.
	// So Revision 1 creates it. Otherwise it returns ErrConflict, even for a repeat.
	ReplaceTable(context.Context, Table) error

	// WatchTable reports the scope's table to seen, from one goroutine at a time: first as it is,
	// if there is one, and then every change. It may lag, repeat a state, or skip one that has
	// been replaced. Like Watch, it blocks until ctx ends or it can no longer do so, returns the
	// cause, never nil, and leaves no goroutine.
	WatchTable(ctx context.Context, scope string, seen func(Table)) error

	// List returns the scope's pods and heartbeats as Watch would report them, from the store,
	// never from a cache. Each is no older than the call.
	List(ctx context.Context, scope string) ([]Status, []Heartbeat, error)
}

// A Table is the one record in which a scope's replicas agree on who holds what. No heartbeat owns
// it, and a Manager never deletes it. A backend stores every field exactly.
type Table struct {
	// Scope identifies the table.
	Scope string
	// Revision counts the writes.
	Revision int64
	// Details is the Manager's own: at most 8 KiB of UTF-8 that the backend does not read.
	Details string
}

// Peers is how one instance and the others of its scope reach each other. Package peers has the
// real one, and package fake has one in memory. A value serves one Manager.
type Peers interface {
	// Listen starts to accept streams, and returns what the instance should publish so that
	// others can reach it. It is called once, before any Dial.
	//
	// A caller proves that it holds a key. If known returns false for that key, it gets nowhere.
	// Otherwise serve is called in a goroutine of its own, and the stream is closed when it
	// returns. Both functions are safe for concurrent use.
	Listen(known func(key string) bool, serve func(key string, stream io.ReadWriteCloser)) (Contact, error)

	// Dial opens a stream to the instance that published the contact, once that has proved that
	// it holds the contact's key and has accepted this one's. The context bounds only that.
	//
	// A stream delivers bytes in order, and each Write promptly. One goroutine may read while
	// another writes, and a third may close it, which ends both calls with an error.
	Dial(context.Context, Contact) (io.ReadWriteCloser, error)

	// Close stops listening, closes every stream, and returns when no goroutine is left, those
	// of serve included.
	Close()
}

// A Contact says how to reach an instance. It holds no secret.
type Contact struct {
	// Address is a host:port, with an IPv6 host in brackets.
	Address string
	// Key identifies the key that the instance holds: at most 128 printable ASCII characters.
	Key string
}
