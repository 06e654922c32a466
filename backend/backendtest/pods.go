package backendtest

import (
	"errors"
	"regexp"
	"strconv"

	"github.com/poolmgr/poolmgr/backend"
)

func checkFingerprint(s *suite) {
	f := s.fingerprint(s.Template)
	if !regexp.MustCompile(`^[A-Za-z0-9]{1,63}$`).MatchString(f) {
		s.Errorf("the fingerprint is %q, want 1 to 63 letters and digits", f)
	}
	for range 20 { // enough to show a map's random order
		if again := s.fingerprint(s.Template); again != f {
			s.Fatalf("one template has the fingerprints %q and %q", f, again)
		}
	}
	if s.OtherTemplate != nil && s.fingerprint(s.OtherTemplate) == f {
		s.Errorf("Template and OtherTemplate have the same fingerprint")
	}
	if s.BadTemplate != nil {
		if _, err := s.Backend.Fingerprint(s.BadTemplate); err == nil {
			s.Errorf("Fingerprint accepted BadTemplate")
		}
	}
	// A host may pass anything. Whether these are refused is the backend's choice, but a panic is not.
	for _, stray := range []any{nil, 7, (*struct{})(nil), func() {}} {
		_, _ = s.Backend.Fingerprint(stray)
	}
}

func specialized(r backend.Record, function string) backend.Record {
	r.State, r.Function, r.Version = backend.StateSpecializing, function, "v1"
	return r
}

func checkPodLife(s *suite) {
	v, owner := s.watch(), s.newInstance()
	name, warm := s.newPod(owner)
	other, _ := s.newPod(owner)
	ready := v.awaitPhase(name, backend.Ready)
	if ready.Record != warm {
		s.Errorf("the new pod has the record %+v, want %+v", ready.Record, warm)
	}
	if s.fingerprint(s.Template) != warm.Fingerprint {
		s.Errorf("CreatePod changed the template")
	}
	if p, q := ready.Pod, v.awaitPhase(other, backend.Ready).Pod; p.Address == q.Address ||
		p.Token != "" && p.Token == q.Token || p.Dir != "" && p.Dir == q.Dir {
		s.Errorf("pods %s and %s share an address, a token or a folder", p, q)
	}

	claimed := specialized(warm, "f")
	if got := s.mustUpdate(name, as(warm), claimed); got.Pod != ready.Pod || got.Phase != backend.Ready {
		s.Errorf("UpdatePod returned a pod that is %v at %q, want it Ready and as the watch reported it", got.Phase, got.Pod.Address)
	}
	v.awaitRecord(name, claimed)
	if pods, _ := s.snapshot(); pods[name].Pod != ready.Pod {
		s.Errorf("two watches disagree on the addresses, token or folder of pod %s", name)
	}

	s.want(nil, s.remove(name, as(claimed)), "DeletePod")
	if got, err := s.update(name, as(claimed), claimed); !errors.Is(err, backend.ErrNotFound) && (err != nil || got.Phase != backend.Deleting) {
		s.Errorf("UpdatePod of a deleted pod returned %v and %v, want ErrNotFound or the phase Deleting", got.Phase, err)
	}
	v.awaitPodGone(name)
	_, err := s.update(name, as(claimed), claimed)
	s.want(backend.ErrNotFound, err, "UpdatePod of a pod that has gone")
	s.want(backend.ErrNotFound, s.remove(name, as(claimed)), "DeletePod of a pod that has gone")
	s.wantRecord(other, warm)
}

func checkRepeatedCreate(s *suite) {
	v := s.watch()
	name, warm := s.newPod(s.newInstance())
	s.want(nil, s.create(name, warm), "CreatePod repeated at once")
	ready := v.awaitPhase(name, backend.Ready)
	claimed := specialized(warm, "f")
	s.mustUpdate(name, as(warm), claimed)
	s.want(nil, s.create(name, warm), "CreatePod repeated late")
	s.wantRecord(name, claimed)
	if pods, _ := s.snapshot(); len(pods) != 1 || pods[name].Pod != ready.Pod {
		s.Errorf("after a repeated CreatePod the pods are %+v, want only the first, unchanged", pods)
	}
}

func checkEarlyDelete(s *suite) {
	name, warm := s.newPod(s.newInstance())
	s.want(nil, s.remove(name, as(warm)), "DeletePod straight after CreatePod")
	// An older watch may skip the pod's whole life.
	v := s.watch()
	v.await("the pod to go", func() bool { return len(v.pods) == 0 })
}

func checkConditions(s *suite) {
	owner, peer := s.newInstance(), s.newInstance()
	name, warm := s.newPod(owner)
	claimed := specialized(warm, "f")
	for what, cond := range map[string]backend.Condition{
		"another owner":            {Owner: peer.Instance, State: backend.StateWarm},
		"another owner, any state": {Owner: peer.Instance},
		"another state":            {Owner: owner.Instance, State: backend.StateServing},
	} {
		_, err := s.update(name, cond, claimed)
		s.want(backend.ErrConflict, err, "UpdatePod on condition of "+what)
		s.want(backend.ErrConflict, s.remove(name, cond), "DeletePod on condition of "+what)
	}
	s.wantRecord(name, warm)

	s.mustUpdate(name, as(warm), claimed)
	s.mustUpdate(name, as(warm), claimed) // as after a lost reply
	_, err := s.update(name, as(warm), specialized(warm, "g"))
	s.want(backend.ErrConflict, err, "UpdatePod for a second function")
	s.want(backend.ErrConflict, s.remove(name, as(warm)), "DeletePod on condition of the earlier state")

	adopted := claimed
	adopted.Owner, adopted.State = peer.Instance, "from-a-later-release"
	s.mustUpdate(name, owned(owner.Instance), adopted)
	s.mustUpdate(name, owned(owner.Instance), adopted)
	_, err = s.update(name, owned(owner.Instance), claimed)
	s.want(backend.ErrConflict, err, "UpdatePod by the earlier owner")
	s.want(backend.ErrConflict, s.remove(name, owned(owner.Instance)), "DeletePod by the earlier owner")
	s.wantRecord(name, adopted)
	s.want(nil, s.remove(name, owned(peer.Instance)), "DeletePod by the new owner, in any state")
}

func checkRacingUpdates(s *suite) {
	name, current := s.newPod(s.newInstance())
	for round := range 10 {
		records := make([]backend.Record, 4)
		var calls []func() error
		for i := range records {
			records[i] = specialized(current, "f"+strconv.Itoa(i))
			records[i].State = backend.State("round-" + strconv.Itoa(round))
			calls = append(calls, func() error {
				_, err := s.update(name, as(current), records[i])
				return err
			})
		}
		current = records[s.race("updates on one condition", calls...)]
	}
	s.wantRecord(name, current)
}

func checkAdoptionAgainstDelete(s *suite) {
	v := s.watch()
	owners := []backend.Heartbeat{s.newInstance(), s.newInstance()}
	for range 3 {
		name, current := s.newPod(owners[0])
		v.awaitRecord(name, current)
		// The pod changes hands until a delete wins.
		for round := 1; ; round++ {
			adopted := current
			adopted.Owner = owners[round%2].Instance
			calls := []func() error{
				func() error { return s.remove(name, as(current)) },
				func() error {
					got, err := s.update(name, as(current), adopted)
					if err == nil && got.Phase == backend.Deleting {
						return backend.ErrNotFound
					}
					return err
				},
			}
			if round == 5 {
				calls = calls[:1]
			}
			if s.race("a delete and an adoption", calls...) == 0 {
				break
			}
			current = adopted
			s.wantRecord(name, current)
		}
		v.awaitPodGone(name)
	}
}

func checkCrash(s *suite) {
	if s.Crash == nil {
		s.Skip("Config.Crash is nil")
	}
	v := s.watch()
	name, warm := s.newPod(s.newInstance())
	s.Crash(v.awaitPhase(name, backend.Ready).Pod)
	if got := v.awaitPhase(name, backend.Failed).Cause; s.CrashCause.Kind != "" && got != s.CrashCause {
		s.Errorf("a crashed pod has the cause %+v, want %+v", got, s.CrashCause)
	}
	if got := s.mustUpdate(name, as(warm), specialized(warm, "f")); got.Phase != backend.Failed {
		s.Errorf("UpdatePod of a crashed pod returned the phase %v, want failed", got.Phase)
	}
	s.want(nil, s.remove(name, owned(warm.Owner)), "DeletePod of a crashed pod")
	v.awaitPodGone(name)
}
