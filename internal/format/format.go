// Package format is the Manager's part of the stored format: the Details of records and heartbeats.
//
// Every later release reads what it writes. Add fields; never rename one or change its meaning.
// Durations are in nanoseconds, unless a field says otherwise.
package format

import (
	"encoding/json"
	"strings"
	"time"
)

const (
	version = 1
	// guarded is the format of a pod that a reader of format 1 could misuse, and so must not adopt.
	guarded = 2
	// Longest is the longest duration that is kept as given, so that sums of them cannot overflow.
	Longest = 50 * 365 * 24 * time.Hour
	// Stateful and SingleUse are the modes that clean-up and adoption treat apart.
	Stateful, SingleUse = "stateful", "single-use"
	// ReservedFunction and ReservedDetails stand in a reserved pod's record for those that it will have.
	ReservedFunction, ReservedDetails = "poolmgr-reserved", `{"format":2}`
)

// Pod is a specialized pod's details. A generic pod has none.
type Pod struct {
	Format      int           `json:"format"`
	Mode        string        `json:"mode"`
	Concurrency int           `json:"concurrency,omitempty"`
	MaxPods     int           `json:"maxPods,omitempty"`
	IdleTimeout time.Duration `json:"idleTimeout,omitempty"`
	// BusyFor is how long after it was offered the pod may still be running its owner's requests.
	BusyFor time.Duration `json:"busyFor,omitempty"`
	// Term is that of the shard whose holder wrote the record, and zero for a pod that belongs to no shard.
	Term int64 `json:"term,omitempty"`
	// Labels are the function's own.
	Labels string `json:"labels,omitempty"`

	// A pod that has any of the rest has format 2.
	Tenant  string        `json:"tenant,omitempty"`
	MaxLife time.Duration `json:"maxLife,omitempty"`
	// LoadedAt goes with MaxLife. It is Unix time in milliseconds, by the writer's clock.
	LoadedAt int64 `json:"loadedAt,omitempty"`
}

// Encode returns the text to store.
func (p Pod) Encode() string {
	if p.Format = version; p.Tenant != "" || p.MaxLife != 0 {
		p.Format = guarded
	}
	return encode(p)
}

// DecodePod returns false for details that this release cannot trust, and for a reserved pod's.
func DecodePod(text string) (p Pod, ok bool) {
	if json.Unmarshal([]byte(text), &p) != nil || p.Format != version && p.Format != guarded || text == ReservedDetails {
		return Pod{}, false
	}
	p.BusyFor = min(p.BusyFor, Longest)
	return p, true
}

// Heartbeat is a heartbeat's details.
type Heartbeat struct {
	Format             int           `json:"format"`
	HeartbeatTimeout   time.Duration `json:"heartbeatTimeout"`
	MaxFunctionTimeout time.Duration `json:"maxFunctionTimeout"`
	Handover           bool          `json:"handover,omitempty"`
	Closing            bool          `json:"closing,omitempty"`
	// Waited says, by instance id, how long this instance and those before it have waited on another.
	Waited map[string]Wait `json:"waited,omitempty"`
	// Peers is set while the instance takes part in the shards. MaxFunctionTimeout then covers its peers' requests too.
	Peers *Peers `json:"peers,omitempty"`
	// Left says that it took part, and that every home knows how long its requests may run.
	Left bool `json:"left,omitempty"`
}

// Peers says how to reach an instance, and has its own MaxFunctionTimeout.
type Peers struct {
	Address            string        `json:"address"`
	Key                string        `json:"key"`
	MaxFunctionTimeout time.Duration `json:"maxFunctionTimeout"`
}

// A Wait is a Beat, and the milliseconds for which it has not changed. With a Beat of zero, they
// are the milliseconds since the instance was known to be dead.
type Wait [2]int64

// Encode returns the text to store.
func (h Heartbeat) Encode() string {
	h.Format = version
	return encode(h)
}

// DecodeHeartbeat takes the reader's own timeouts for any that it cannot read.
func DecodeHeartbeat(text string, own Heartbeat) (h Heartbeat) {
	_ = json.Unmarshal([]byte(text), &h)
	readable := func(theirs, ours time.Duration) time.Duration {
		if theirs <= 0 {
			return ours
		}
		return min(theirs, Longest)
	}
	h.HeartbeatTimeout = readable(h.HeartbeatTimeout, own.HeartbeatTimeout)
	h.MaxFunctionTimeout = readable(h.MaxFunctionTimeout, own.MaxFunctionTimeout)
	return h
}

func encode(details any) string {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false) // or a tenant's name could take six times its size
	_ = encoder.Encode(details)  // plain fields cannot fail
	return strings.TrimSuffix(text.String(), "\n")
}
