package format

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/poolmgr/poolmgr/internal/seeded"
)

var own = Heartbeat{HeartbeatTimeout: time.Second, MaxFunctionTimeout: time.Minute}

func TestTheStoredTextDoesNotChange(t *testing.T) {
	got := []string{
		Pod{Mode: Stateful, Concurrency: 2, MaxPods: 3, IdleTimeout: 4, BusyFor: 5}.Encode(),
		Heartbeat{HeartbeatTimeout: 2, MaxFunctionTimeout: 3, Handover: true, Closing: true, Waited: map[string]Wait{"i": {4, 5}}}.Encode(),
	}
	want := []string{
		`{"format":1,"mode":"stateful","concurrency":2,"maxPods":3,"idleTimeout":4,"busyFor":5}`,
		`{"format":1,"heartbeatTimeout":2,"maxFunctionTimeout":3,"handover":true,"closing":true,"waited":{"i":[4,5]}}`,
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestDetailsComeBackAsTheyWereWritten(t *testing.T) {
	seeded.Run(t, 100, func(t *testing.T, random *rand.Rand) {
		long := func() time.Duration { return seeded.UpTo(random, Longest) }
		p := Pod{1, seeded.Pick(random, Stateful, "shared", `"é<`), random.IntN(3), random.Int(), long(), long(), random.Int64(), "a=b", "", 0, 0}
		if random.IntN(2) == 0 {
			p.Format, p.Tenant, p.MaxLife, p.LoadedAt = 2, `"é<`, long(), random.Int64()
		}
		if got, ok := DecodePod(p.Encode()); !ok || got != p {
			t.Errorf("got %+v, %v, want %+v", got, ok, p)
		}
		h := Heartbeat{1, long(), long(), random.IntN(2) == 0, random.IntN(2) == 0, map[string]Wait{"i": {random.Int64(), random.Int64()}}, &Peers{"[::1]:1", "key", long()}, random.IntN(2) == 0}
		if diff := cmp.Diff(h, DecodeHeartbeat(h.Encode(), own)); diff != "" {
			t.Error(diff)
		}
	})
}

func TestDamagedDetailsGiveDurationsThatAreSafeToAdd(t *testing.T) {
	seeded.Run(t, 500, func(t *testing.T, random *rand.Rand) {
		odd := func() time.Duration {
			return seeded.Pick[time.Duration](random, 0, -1, 1, math.MinInt64, math.MaxInt64)
		}
		damage := func(text string) string {
			i := random.IntN(len(text))
			return seeded.Pick(random, text, text[:i], text[:i]+seeded.Pick(random, "9", "-", `"`, "{", "\xff")+text[i+1:])
		}
		text := damage(Heartbeat{HeartbeatTimeout: odd(), MaxFunctionTimeout: odd()}.Encode())
		if h := DecodeHeartbeat(text, own); min(h.HeartbeatTimeout, h.MaxFunctionTimeout) <= 0 || max(h.HeartbeatTimeout, h.MaxFunctionTimeout) > Longest {
			t.Errorf("%s gives %+v", text, h)
		}
		text = damage(Pod{Mode: Stateful, BusyFor: odd()}.Encode())
		if p, ok := DecodePod(text); p.BusyFor > Longest || !ok && p != (Pod{}) {
			t.Errorf("%s gives %+v, %v", text, p, ok)
		}
	})
}

func TestALaterReleaseMayAddFieldsButItsOtherFormatsAreNotTrusted(t *testing.T) {
	for text, want := range map[string]bool{`{"format":1,"new":[1]}`: true, `{"format":3,"mode":"shared"}`: false, `{}`: false, ``: false} {
		if _, ok := DecodePod(text); ok != want {
			t.Errorf("%s: trusted is %v", text, ok)
		}
	}
	if h := DecodeHeartbeat(`{"format":2,"maxFunctionTimeout":7}`, own); h.MaxFunctionTimeout != 7 || h.HeartbeatTimeout != own.HeartbeatTimeout {
		t.Errorf("got %+v, want the peer's timeout where it is readable, and otherwise the reader's", h)
	}
}

func FuzzDetailsThatAreReadCanBeStoredAgain(f *testing.F) {
	f.Add(Pod{Mode: Stateful, Tenant: "<a>", MaxLife: 1, LoadedAt: 2, BusyFor: math.MaxInt64, Labels: "a=b"}.Encode())
	f.Add(Heartbeat{HeartbeatTimeout: -1, Waited: map[string]Wait{"i": {4, 5}}, Peers: &Peers{"a:1", "k", 3}}.Encode())
	f.Add(ReservedDetails)
	f.Fuzz(func(t *testing.T, text string) {
		if p, ok := DecodePod(text); ok {
			again, ok := DecodePod(p.Encode())
			if p.Format = again.Format; !ok || again != p || p.BusyFor > Longest {
				t.Errorf("%+v came back as %+v, %v", p, again, ok)
			}
		}
		h := DecodeHeartbeat(text, own)
		if min(h.HeartbeatTimeout, h.MaxFunctionTimeout) <= 0 || max(h.HeartbeatTimeout, h.MaxFunctionTimeout) > Longest {
			t.Errorf("%+v has a timeout that cannot be used", h)
		}
		if again := DecodeHeartbeat(h.Encode(), Heartbeat{}); again.Encode() != h.Encode() {
			t.Errorf("%+v came back as %+v", h, again)
		}
	})
}
