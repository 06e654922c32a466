package backendtest

import (
	"bufio"
	"context"
	"io"
	"maps"
	"strings"

	"github.com/poolmgr/poolmgr/backend"
)

var (
	labelChecks  = []check{{"labels are written with a record and outlast it", checkLabels}}
	outputChecks = []check{{"output is read and followed until the pod goes", checkOutput}}
)

func checkLabels(s *suite) {
	name, warm := s.newPod(s.newInstance())
	claimed := specialized(warm, "f")
	labels := backend.Labels{Tenant: pad("../Tenant/関数 ", 1024, "0"), Own: map[string]string{"example.com/a": "B_1", "empty": ""}}
	label := func(name string, cond backend.Condition) error {
		return bounded(s, func(ctx context.Context, req backend.UpdateRequest) error {
			status, err := s.Backend.(backend.Labeler).LabelPod(ctx, req, labels)
			if err == nil && (status.Pod.Name != name || status.Record != claimed) {
				s.Errorf("LabelPod returned %+v, want pod %s with the record %+v", status, name, claimed)
			}
			return err
		}, backend.UpdateRequest{Scope: s.scope, Name: name, If: cond, Record: claimed})
	}
	wantLabels := func(want backend.Labels, when string) {
		if s.Labels == nil {
			return
		}
		if got := s.Labels(name); got.Tenant != want.Tenant || !maps.Equal(got.Own, want.Own) {
			s.Errorf("%s the labels are %+v, want %+v", when, got, want)
		}
	}
	s.want(backend.ErrNotFound, label(unique("pod"), as(warm)), "LabelPod of a missing pod")
	s.want(backend.ErrConflict, label(name, owned("another")), "LabelPod on condition of another owner")
	s.want(backend.ErrConflict, label(name, as(claimed)), "LabelPod on condition of another state")
	wantLabels(backend.Labels{}, "after a conflict")
	s.want(nil, label(name, as(warm)), "LabelPod")
	s.want(nil, label(name, as(warm)), "a repeated LabelPod")
	s.wantRecord(name, claimed)
	wantLabels(labels, "after LabelPod")
	adopted := claimed
	adopted.Owner, adopted.State = s.newInstance().Instance, backend.StateServing
	s.mustUpdate(name, as(claimed), adopted)
	wantLabels(labels, "after an adoption")
}

func checkOutput(s *suite) {
	ctx, cancel := context.WithTimeout(context.Background(), s.Timeout)
	defer cancel()
	v, reader := s.watch(), s.Backend.(backend.OutputReader)
	name, warm := s.newPod(s.newInstance())
	pod := v.awaitPhase(name, backend.Ready).Pod
	open := func(ctx context.Context, lines int, follow bool) io.ReadCloser {
		r, err := reader.ReadOutput(ctx, backend.OutputRequest{Scope: s.scope, Name: name, Lines: lines, Follow: follow})
		s.want(nil, err, "ReadOutput")
		s.Cleanup(func() { _ = r.Close() })
		return r
	}
	rest := func(r io.Reader, what string) string {
		text, err := io.ReadAll(r)
		s.want(nil, err, "reading "+what)
		return string(text)
	}
	_, err := reader.ReadOutput(ctx, backend.OutputRequest{Scope: s.scope + "-2", Name: name})
	s.want(backend.ErrNotFound, err, "ReadOutput from another scope")

	brief, end := context.WithCancel(ctx)
	interrupted := open(brief, 0, true)
	end()
	if _, err := io.ReadAll(interrupted); err == nil {
		s.Errorf("a follower whose context ended got io.EOF, as if the runtime had ended")
	}

	follower, last := bufio.NewReader(open(ctx, 0, true)), ""
	if s.Print != nil {
		last = "two é\nthree\n"
		s.Print(pod, "one\n"+last)
		for line := ""; line != "three\n"; {
			line, err = follower.ReadString('\n')
			s.want(nil, err, "following what was printed")
		}
		if got := rest(open(ctx, 2, false), "the last lines"); got != last {
			s.Errorf("the last 2 lines are %q, want %q", got, last)
		}
		last = "one\n" + last
	}
	if s.Crash != nil {
		s.Crash(pod)
		rest(follower, "to the end of a crashed runtime")
		v.awaitPhase(name, backend.Failed)
		if got := rest(open(ctx, 0, true), "a failed pod's output"); !strings.Contains(got, last) {
			s.Errorf("a failed pod's output is %q, want %q in it", got, last)
		}
	}
	s.want(nil, s.remove(name, as(warm)), "DeletePod")
	rest(follower, "to the end of a deleted pod")
	v.awaitPodGone(name)
	_, err = reader.ReadOutput(ctx, backend.OutputRequest{Scope: s.scope, Name: name})
	s.want(backend.ErrNotFound, err, "ReadOutput of a pod that has gone")
}
