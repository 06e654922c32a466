package backend

// A Cause says what a pod died of. The zero value is none, or one that is not known.
type Cause struct {
	Kind CauseKind
	// ExitCode is set for Exited. For a process that a signal ended, it is 128 plus the signal's number.
	ExitCode int
}

// A CauseKind is one of a few words, so it suits a metric's label. Later releases may add some.
type CauseKind string

// The kinds of cause.
const (
	OutOfMemory CauseKind = "out-of-memory" // it was killed for the memory that it used
	Exited      CauseKind = "exited"        // its runtime or sidecar ended
	Disrupted   CauseKind = "disrupted"     // something other than a Manager took it away, as a node's drain does
	NodeLost    CauseKind = "node-lost"     // its node died or was shut down
	EndOfLife   CauseKind = "end-of-life"   // it had lived as long as its function or its template allows
)
