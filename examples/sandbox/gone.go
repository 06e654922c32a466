package main

import (
	"errors"
	"fmt"
	"net/http"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
)

// writeGone answers for a session that has no pod, with how it ended if that is known.
func writeGone(w http.ResponseWriter, err error) {
	word, text := "unknown", "the session has ended or was lost; open another"
	if end, ok := errors.AsType[*poolmgr.EndError](err); ok {
		var sentence string
		word, sentence = explain(end)
		if text += "\n" + sentence; end.Output != "" {
			text += "; its last lines:\n" + end.Output
		}
	}
	w.Header().Set("Session-End", word)
	http.Error(w, text, http.StatusGone)
}

// explain leaves out the EndError's Detail, which may describe the cluster.
func explain(end *poolmgr.EndError) (word, sentence string) {
	switch cause := end.Cause; {
	case cause.Kind == backend.OutOfMemory:
		return "out-of-memory", "it ran out of memory"
	case cause.Kind == backend.Exited:
		return "exited", fmt.Sprint("it exited with code ", cause.ExitCode)
	case cause.Kind == backend.EndOfLife:
		return "end-of-life", "it reached the longest life of a session"
	case end.Reason == poolmgr.ReasonIdle:
		return "idle", "it was unused for too long"
	case end.Reason == poolmgr.ReasonEvicted:
		return "ended", "it was ended on request"
	case cause.Kind == backend.Disrupted:
		return "disrupted", "it was removed from its machine"
	case cause.Kind == backend.NodeLost:
		return "node-lost", "its machine failed"
	}
	return "lost", "it failed"
}
