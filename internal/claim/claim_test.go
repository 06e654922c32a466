package claim

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr/internal/quota"
	"github.com/poolmgr/poolmgr/internal/seeded"
	"github.com/poolmgr/poolmgr/internal/slots"
)

func TestLinesMatchOneListInOrderOfArrival(t *testing.T) {
	seeded.Run(t, 50, func(t *testing.T, random *rand.Rand) {
		var l Lines[int]
		var claims [8]Claim[int]
		var demands [8]Demand
		var list []int
		toBack := func(f int) { list = append(slices.DeleteFunc(list, func(g int) bool { return g == f }), f) }
		first := func(lines ...Line) int {
			return slices.IndexFunc(list, func(f int) bool { return demands[f].Pods > 0 && slices.Contains(lines, demands[f].Line) })
		}
		for now := range time.Duration(300) {
			f, d := random.IntN(len(claims)), Demand{random.IntN(3), Line(random.IntN(int(lines)))}
			old, since := demands[f], claims[f].Since
			if d.Pods > 0 && (old.Pods == 0 || old.Line != d.Line) {
				toBack(f)
				since = now
			}
			if changed := l.Set(&claims[f], f, "", d, now, 0); changed != (d != old && d.Pods+old.Pods > 0) || claims[f].Since != since {
				t.Fatalf("from %+v to %+v: changed is %v, since %v", old, d, changed, claims[f].Since)
			}
			demands[f] = d

			trials, order := random.IntN(4)-1, [][]Line{{Cold}, {Spread}, {Trial}, {Ahead}, {Roll}}
			if trials > 0 {
				order[0] = []Line{Cold, Trial}
			}
			i := slices.IndexFunc(order, func(lines []Line) bool { return first(lines...) >= 0 })
			if line, ok := l.Next(trials); ok != (i >= 0) {
				t.Fatalf("Next is %v, %v for %+v", line, ok, demands)
			} else if ok {
				want := list[first(order[i]...)]
				if got := l.TakeTurn(line); got != want {
					t.Fatalf("with %d trials allowed, it is the turn of %d, want %d: %+v in the order %v", trials, got, want, demands, list)
				}
				toBack(want)
			}

			var pods [lines]int
			waiting := 0
			for _, d := range demands {
				if pods[d.Line] += d.Pods; d.Pods > 0 && d.Line <= Spread {
					waiting++
				}
			}
			by := l.ByClass(trials)
			if by[quota.Cold]+by[quota.Trial] != pods[Cold]+pods[Trial] || by[quota.Trial] != max(pods[Trial]-max(trials, 0), 0) ||
				by[quota.Spread] != pods[Spread] || by[quota.Roll] > pods[Roll]+1 || l.Pods(Ahead, Retry) != pods[Ahead]+pods[Retry] || l.Waiting() != waiting {
				t.Fatalf("with %d trials allowed: %v and %d waiting, for %+v", trials, by, l.Waiting(), demands)
			}
			spared := random.IntN(4)
			refused := l.AllBut(spared)
			if len(refused) != max(waiting-spared, 0) || len(refused) > 0 && spared > 0 && pods[Cold] > 0 &&
				!slices.ContainsFunc(list, func(f int) bool {
					return demands[f].Pods > 0 && demands[f].Line == Cold && !slices.Contains(refused, f)
				}) {
				t.Fatalf("all but %d are %v, of %+v", spared, refused, demands)
			}
		}
	})
}

func TestDemandStaysWithinItsBoundsAndLeavesNoCallerWithoutAPod(t *testing.T) {
	seeded.Run(t, 100, func(t *testing.T, random *rand.Rand) {
		var o Outlook
		now := time.Minute
		few := func() int { return random.IntN(2) * random.IntN(6) }
		for range 200 {
			switch now += seeded.UpTo(random, time.Second); random.IntN(12) {
			case 0:
				o.Expect(now + seeded.UpTo(random, time.Second))
			case 1:
				o.GaveUp(now)
			case 2:
				o.GotPod()
				o.Loaded(now, seeded.UpTo(random, time.Second))
			case 3:
				o.Released(now, seeded.UpTo(random, time.Second))
			}
			f := Function{
				Counts: slots.Counts{Usable: few(), Leases: few()}, Loading: few(), Room: seeded.Pick(random, few()-1, 1000), Concurrency: few(), Floor: few() / 2,
				SingleUse: random.IntN(5) == 0, Waiters: few() * few(), Allowance: seeded.Pick(random, 0, 1, 1000, 1000), Proven: random.IntN(2) == 0,
				WarmedUp: random.IntN(2) == 0, StartTime: seeded.Pick(random, 0, time.Second), Patience: 2 * time.Second,
			}
			d, again := o.Demand(now, f)
			have := f.Usable + f.Loading
			podless := f.Waiters > 0 && have == 0 && f.Room > 0 && f.Allowance > 0
			var broken string
			switch {
			case again != 0 && again <= now:
				broken = "the next look is not in the future"
			case podless && (d.Pods == 0 || d.Line > Spread):
				broken = "callers wait with no pod coming"
			case d.Pods == 0:
			case d.Pods < 0 || d.Pods > f.Room || d.Pods+f.Loading > f.Allowance:
				broken = "it passes the room or the allowance"
			case !f.WarmedUp && (d.Pods+f.Loading > MaxUntried || d.Line <= Spread && d.Pods+f.Loading > 1):
				broken = "an untried function risks too much"
			case d.Pods > max(f.Waiters, f.Floor, 1) || d.Line <= Spread && f.Waiters == 0:
				broken = "nobody needs so many"
			case d.Line == Cold && !f.Proven || d.Line <= Trial && have > 0:
				broken = "it jumps the queue"
			}
			if broken != "" {
				t.Fatalf("%s: %+v until %v, at %v, for %+v", broken, d, again, now, f)
			}
		}
	})
}

func TestAQueueThatLastsGetsAPodForEveryCallerAndABriefOneGetsNone(t *testing.T) {
	seeded.Run(t, 100, func(t *testing.T, random *rand.Rand) {
		var o Outlook
		f := Function{
			Counts: slots.Counts{Usable: 1 + random.IntN(4)}, Room: 1000, Allowance: 1000, Proven: true, WarmedUp: true,
			Concurrency: 1 + random.IntN(4), Waiters: 1 + random.IntN(40), StartTime: time.Second,
		}
		o.Released(time.Minute, seeded.UpTo(random, 10*time.Millisecond))
		d, again := o.Demand(time.Minute, f)
		if d.Pods != 0 {
			t.Fatalf("%+v for a queue that ends before a pod could start: %+v", d, f)
		}
		for again != 0 && again < time.Minute+2*f.StartTime { // no lease ends
			d, again = o.Demand(again, f)
		}
		if want := (Demand{(f.Waiters + f.Concurrency - 1) / f.Concurrency, Spread}); d != want || again != 0 {
			t.Fatalf("got %+v until %v, want %+v for %+v", d, again, want, f)
		}
		f.Loading = d.Pods
		if d, _ = o.Demand(time.Hour, f); d.Pods != 0 {
			t.Errorf("%+v more with enough loading: %+v", d, f)
		}
	})
}

func TestAnExpectedCallAndARetryAreWaitedForOnlySoLong(t *testing.T) {
	f := Function{Room: 5, Allowance: 5, Patience: 2 * time.Second, SlowStart: 3 * time.Second}
	for line, end := range map[Line]time.Duration{Ahead: 62 * time.Second, Retry: 65 * time.Second} {
		var o Outlook
		if line == Ahead {
			o.Expect(time.Minute)
			if d, again := o.Demand(time.Second, f); d.Pods != 0 || again != time.Minute {
				t.Errorf("before the call is expected: %+v until %v", d, again)
			}
		} else {
			o.GaveUp(time.Minute)
		}
		now := time.Minute
		for d, again := o.Demand(now, f); d == (Demand{1, line}) && again > now; d, again = o.Demand(now, f) {
			now = again
		}
		if now != end {
			t.Errorf("line %d: a pod is wanted until %v, want %v", line, now, end)
		}
	}
}
