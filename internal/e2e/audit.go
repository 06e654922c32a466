package e2e

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// A Request is one that the kube backend made, as the API server's audit log has it.
type Request struct {
	// Verb and Resource are as in RBAC. Name is the object's, if there is one.
	Verb, Resource, Name string
	// URI has the path and the query.
	URI string
	// Code is the answer's HTTP status.
	Code int
	// Received is when the server began it, and Answered when it was done.
	Received, Answered time.Time
}

// String returns the verb and the resource, such as "patch pods".
func (r Request) String() string { return r.Verb + " " + r.Resource }

// auditLog follows the log that hack/cluster keeps beside its kubeconfig.
type auditLog struct {
	reader  *bufio.Reader // nil if there is no log
	partial []byte
}

func (a *auditLog) open(t testing.TB, kubeconfig string) {
	file, err := os.Open(filepath.Join(filepath.Dir(kubeconfig), "logs", "audit.jsonl"))
	if err != nil {
		return
	}
	t.Cleanup(func() { file.Close() })
	if _, err := file.Seek(0, io.SeekEnd); err != nil {
		t.Fatal(err)
	}
	a.reader = bufio.NewReader(file)
}

// Requests returns what the kube backend has asked in the namespace since the last call.
// It skips the test on a cluster that is not hack/cluster's.
func (ns *Namespace) Requests() []Request {
	ns.t.Helper()
	log := &ns.audit
	if log.reader == nil {
		ns.t.Skip("there is no audit log beside the kubeconfig")
	}
	// A request is logged after it is answered, so read up to one of our own.
	marker := rand.Text()
	ns.must(ns.Do(http.MethodGet, "serviceaccounts/default?marker="+marker, nil, nil))
	var requests []Request
	Wait(ns.t, "the audit log to catch up", func() bool {
		for {
			rest, err := log.reader.ReadBytes('\n')
			if log.partial = append(log.partial, rest...); err != nil {
				return false
			}
			line := log.partial
			log.partial = nil
			if bytes.Contains(line, []byte(marker)) {
				return true
			}
			if r, ok := parseRequest(line, ns.Name); ok {
				requests = append(requests, r)
			}
		}
	})
	return requests
}

func parseRequest(line []byte, namespace string) (Request, bool) {
	var e struct {
		Stage, Verb, RequestURI, UserAgent string
		ObjectRef                          struct{ Resource, Namespace, Name string }
		ResponseStatus                     struct{ Code int }
		RequestReceivedTimestamp           time.Time
		StageTimestamp                     time.Time
	}
	if !bytes.Contains(line, []byte(namespace)) || json.Unmarshal(line, &e) != nil {
		return Request{}, false
	}
	r := Request{e.Verb, e.ObjectRef.Resource, e.ObjectRef.Name, e.RequestURI, e.ResponseStatus.Code, e.RequestReceivedTimestamp, e.StageTimestamp}
	endOfWatch := e.Verb == "watch" && e.Stage == "ResponseComplete"
	return r, e.UserAgent == "poolmgr" && e.ObjectRef.Namespace == namespace && !endOfWatch
}
