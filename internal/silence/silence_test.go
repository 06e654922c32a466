package silence

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr/backend"
)

// A scene has nodes "a", "b" and so on, whose pods are "a0", "a1" and so on.
type scene struct {
	Detector
	now    time.Duration
	silent []string // nodes and pods
	probes int
}

func newScene(pods ...int) *scene {
	s := &scene{now: time.Hour}
	for node, n := range pods {
		for i := range n {
			s.Saw(status(fmt.Sprintf("%c%d", 'a'+node, i), backend.Ready), 1)
		}
	}
	return s
}

func status(name string, phase backend.Phase) backend.Status {
	return backend.Status{Pod: backend.Pod{Name: name, Node: name[:1], Address: name}, Phase: phase}
}

// run makes the rounds that fall due within a time.
func (s *scene) run(d time.Duration) {
	end := s.now + d
	for at := s.Deadline(); at != 0 && at < end; at = s.Deadline() {
		s.now = max(s.now, at)
		round, _ := s.Next(s.now)
		var answered []bool
		for _, p := range round.Pods {
			answered = append(answered, !slices.Contains(s.silent, p.Node) && !slices.Contains(s.silent, p.Name))
		}
		if s.probes += len(answered); slices.Contains(answered, false) {
			s.now += Patience
		}
		s.Done(s.now, round, answered)
	}
	s.now = max(s.now, end)
}

func (s *scene) silence(names ...string) {
	s.silent = append(s.silent, names...)
	s.Hint(s.now, names[0][:1]+"0", false)
	s.run(4 * time.Second)
}

func TestANodeIsBlamedOnlyIfAllOfItsPodsAreSilentAndMostOthersAnswer(t *testing.T) {
	for name, c := range map[string]struct {
		pods   []int
		silent []string
		want   Verdict
	}{
		"one of two nodes":              {[]int{2, 1}, []string{"a"}, Suspect},
		"one of many":                   {[]int{50, 3, 3, 3, 3, 3, 3}, []string{"a"}, Suspect},
		"two of many":                   {[]int{3, 3, 3, 3, 3}, []string{"a", "b"}, Suspect},
		"its only pod":                  {[]int{1, 2}, []string{"a"}, Avoided},
		"some of its pods":              {[]int{3, 3}, []string{"a0", "a1"}, Sound},
		"two of three nodes":            {[]int{2, 2, 2}, []string{"a", "b"}, Unclear},
		"every node, each with one pod": {[]int{1, 1}, []string{"a", "b"}, Unclear},
		"the only node":                 {[]int{2}, []string{"a"}, Unclear},
		"the only pod":                  {[]int{1}, []string{"a"}, Sound},
	} {
		s := newScene(c.pods...)
		s.silence(c.silent...)
		if got := s.Verdict("a"); got != c.want || (s.Placement() != nil) != (got >= Avoided) {
			t.Errorf("%s: the verdict is %d and the placement %v, want %d", name, got, s.Placement(), c.want)
		}
	}
}

func TestNodesThatDieInTurnAreBlamedUpToAHalf(t *testing.T) {
	s := newScene(2, 2, 2, 2, 2)
	for _, node := range []string{"a", "b", "c", "d"} {
		s.silence(node)
		s.run(20 * time.Second)
	}
	if got := s.Avoided(); !slices.Equal(got, []string{"a", "b"}) {
		t.Errorf("the avoided nodes are %v", got)
	}
}

func TestBlameEndsByItself(t *testing.T) {
	for name, c := range map[string]struct {
		event func(*scene)
		after time.Duration
	}{
		"a pod answers":   {func(s *scene) { s.silent = []string{"a0"} }, 3 * time.Second},
		"its pods go":     {func(s *scene) { s.Gone("a0"); s.Gone("a1") }, 3 * time.Second},
		"they go unseen":  {func(s *scene) { s.Synced(2) }, 3 * time.Second},
		"nothing happens": {func(*scene) {}, lapse},
	} {
		s := newScene(2, 2)
		s.silence("a")
		s.Saw(status("a0", backend.Deleting), 1)
		s.Saw(status("a1", backend.Deleting), 1)
		if s.run(time.Minute); s.Verdict("a") != Suspect {
			t.Fatal("it ended while the node was silent")
		}
		c.event(s)
		if s.run(c.after); s.Verdict("a") != Sound || s.Placement() != nil || s.Deadline() != 0 {
			t.Errorf("%s: it has not ended", name)
		}
		if s.Synced(2); s.nodes.Len()+s.pods.Len()+s.others.Len() > 0 {
			t.Errorf("%s: something is remembered with no pod left", name)
		}
	}
}

func TestAnyNumberOfSlowRequestsCostsOneProbeASecondForEachNode(t *testing.T) {
	s := newScene(100, 100)
	for i := range 6000 {
		s.Hint(s.now, fmt.Sprint("a", i%100), false)
		s.run(10 * time.Millisecond)
	}
	if s.probes < 55 || s.probes > 61 {
		t.Errorf("a minute took %d probes", s.probes)
	}
}
