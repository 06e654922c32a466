package plan

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr/internal/quota"
	"github.com/poolmgr/poolmgr/internal/seeded"
)

// unlimited is the allowance of a template that has had no trouble.
const unlimited = 1000

func randomPool(random *rand.Rand) Pool {
	few := func() int { return random.IntN(2) * random.IntN(7) }
	p := Pool{Rolling: random.IntN(2) == 0, Kept: few(), Target: few(), HasRoom: true}
	for _, class := range []quota.Class{quota.Cold, quota.Spread, quota.Trial, quota.Ahead, quota.Roll} {
		p.Claims[class] = random.IntN(2) * few()
	}
	for side := range p.Stocks {
		if s := &p.Stocks[side]; Side(side) == Current || p.Rolling {
			*s = Stock{Starting: few(), Blocked: few() / 4, Warm: few(), Flawed: random.IntN(5) == 0, Allowance: seeded.Pick(random, 0, 1, unlimited, unlimited)}
			s.Troubled = s.Blocked > 0 || s.Flawed || random.IntN(4) == 0
		}
	}
	return p
}

// giveUp removes a side's least ready pod.
func giveUp(t *testing.T, p *Pool, side Side) {
	t.Helper()
	s := &p.Stocks[side]
	for _, n := range []*int{&s.Blocked, &s.Starting, &s.Warm} {
		if *n > 0 {
			*n--
			return
		}
	}
	t.Fatalf("side %d has no pod to give up: %+v", side, p)
}

// follow does as the plan says until it says nothing, and counts the pods started and given up on each side.
func follow(t *testing.T, p *Pool) (started, givenUp [2]int) {
	t.Helper()
	for range 1000 {
		side, n := p.Outdated()
		if n <= 0 {
			side = p.Source()
			n = p.Excess(p.Stocks[side].Size(), p.Target)
		}
		if n > 0 {
			if started[side] > 0 {
				t.Fatalf("a pod of side %d was started, and now one is to go: %+v", side, p)
			}
			giveUp(t, p, side)
			givenUp[side]++
			continue
		}
		side, _, lack := p.Start(p.Target)
		if lack == 0 {
			return started, givenUp
		}
		s := &p.Stocks[side]
		if lack < 0 || lack > s.Allowance {
			t.Fatalf("%d pods of side %d are to start: %+v", lack, side, p)
		}
		s.Starting, s.Allowance = s.Starting+1, s.Allowance-1
		started[side]++
	}
	t.Fatalf("the plan never rests: %+v", p)
	return started, givenUp
}

func TestFollowingThePlanComesToARestWithEveryCallerProvidedFor(t *testing.T) {
	seeded.Run(t, 3000, func(t *testing.T, random *rand.Rand) {
		p := randomPool(random)
		follow(t, &p)
		source := p.Stocks[p.Source()]
		if source.Allowance > 0 && (source.Size() < p.Target || p.Unserved() > source.Blocked) {
			t.Errorf("at rest, pods are lacking: %+v", p)
		}
		if p.FallingBack() && p.Stocks[Current].Size() > 1 {
			t.Errorf("at rest, there is more than one probe: %+v", p)
		}
	})
}

// Under a cap, a pool's want may be matched with its own offer. That must not go on for ever.
func TestAPoolDoesNotGiveUpAPodToStartItsLike(t *testing.T) {
	seeded.Run(t, 3000, func(t *testing.T, random *rand.Rand) {
		var q quota.Quota
		p, full := randomPool(random), q.NewCap(quota.Busy)
		account := q.NewAccount(full)
		p.HasRoom = false
		for swaps := 0; ; swaps++ {
			side, why, lack := p.Start(p.Target)
			spareSide, serves, kept, ok := p.Spare()
			if ok != (p.Stocks[Current].Size()+p.Stocks[Previous].Size() > 0) {
				t.Fatalf("that a pod can be spared is %v: %+v", ok, p)
			}
			offer := account.NewOffer(nil)
			offer.Set(quota.Spare, quota.SpareRank(serves))
			yields := lack > 0 && ok && !kept && why != quota.Refill && full.CanYield(why)
			if offer.Withdraw(); !yields {
				return
			}
			if swaps > 50 {
				t.Fatalf("a pod that serves class %d is given up again and again for class %d: %+v", serves, why, p)
			}
			giveUp(t, &p, spareSide)
			p.Stocks[side].Starting++
		}
	})
}

func TestARollToAGoodTemplateKeepsThePoolWarmAndEnds(t *testing.T) {
	seeded.Run(t, 100, func(t *testing.T, random *rand.Rand) {
		target := 1 + random.IntN(10)
		p := Pool{Rolling: true, Target: target, HasRoom: true, Stocks: [2]Stock{{Allowance: unlimited}, {Warm: target, Allowance: unlimited}}}
		now, old := &p.Stocks[Current], &p.Stocks[Previous]
		for {
			_, n := p.Outdated()
			old.Warm -= n
			if follow(t, &p); now.Warm+old.Warm < target || now.Size() > target || old.Starting > 0 {
				t.Fatalf("in mid-roll: %+v", p)
			}
			if now.Starting == 0 {
				break
			}
			ready := 1 + random.IntN(now.Starting)
			now.Starting, now.Warm = now.Starting-ready, now.Warm+ready
		}
		if now.Warm != target || old.Size() > 0 {
			t.Errorf("in the end: %+v", p)
		}
	})
}

func TestAClaimTakesOnlyAWarmPodAndARollOnlyANewOne(t *testing.T) {
	seeded.Run(t, 1000, func(t *testing.T, random *rand.Rand) {
		p := randomPool(random)
		if side, ok := p.Take(true); ok && (side != Current || p.Stocks[side].Warm == 0) {
			t.Errorf("a roll takes from side %d: %+v", side, p)
		}
		side, ok := p.Take(false)
		now, old := p.Stocks[Current], p.Stocks[Previous]
		if ok && p.Stocks[side].Warm == 0 || !ok && (old.Warm > 0 || now.Warm > 0 && !now.Flawed) || side == Current && now.Flawed && old.Warm > 0 {
			t.Errorf("a claim gets side %d, %v: %+v", side, ok, p)
		}
	})
}

func TestTheTargetCoversASteadyRateAndFallsBackAfterIt(t *testing.T) {
	seeded.Run(t, 20, func(t *testing.T, random *rand.Rand) {
		s, now := Size{Min: random.IntN(4), Max: seeded.Pick(random, 5, 1000)}, time.Hour
		perSecond, startTime := 5+random.IntN(20), time.Second+seeded.UpTo(random, 3*time.Second)
		s.Started(startTime)
		for end := now + 2*time.Minute; now < end; now += time.Duration(random.ExpFloat64() * float64(time.Second) / float64(perSecond)) {
			if s.Claimed(now); s.Target(now) < s.Min || s.Target(now) > s.Max {
				t.Fatalf("the target is %d: %+v", s.Target(now), s)
			}
		}
		mean := float64(perSecond) * startTime.Seconds()
		if got := float64(s.Target(now)); got < min(mean, float64(s.Max)) || got > 10*mean {
			t.Errorf("the target is %v, for %.1f claims in a start time", got, mean)
		}
		if n, until := s.Refill(now+50*time.Millisecond, &Pool{Target: 7}); n != 7 || until != 0 {
			t.Errorf("50 ms after the last claim, the refill is %d of 7, until %v", n, until)
		}

		// Asked only when it says so, the pool shrinks to its least size.
		pods, began := s.Target(now), now
		for again := now; again != 0; {
			var n int
			now = again
			target := s.Target(now)
			if n, again = s.Trim(now, target, pods-target); n > max(pods-target, 0) || again != 0 && again <= now || now > began+time.Hour {
				t.Fatalf("at %v, %d of %d pods go, for a target of %d, and next at %v", now, n, pods, target, again)
			}
			pods -= n
		}
		if pods != s.Min {
			t.Errorf("%d pods are left, want %d", pods, s.Min)
		}
	})
}

func TestTheRefillYieldsToABurstButNotToAStream(t *testing.T) {
	const ms = time.Millisecond
	type step struct {
		at                                time.Duration
		waiting, starting, loading, nodes int
		want                              int
	}
	for name, steps := range map[string][]step{
		"until all are served":     {{0, 7, 0, 0, 1, 0}, {900 * ms, 3, 3, 4, 1, 0}, {1000 * ms, 0, 0, 1, 1, 1}, {1100 * ms, 0, 0, 0, 1, 5}},
		"for three start times":    {{0, 7, 0, 0, 1, 0}, {2999 * ms, 7, 7, 0, 1, 0}, {3000 * ms, 7, 7, 0, 1, 5}, {3100 * ms, 13, 12, 0, 1, 5}},
		"but for a spare":          {{0, 1, 0, 0, 0, 1}},
		"but for free nodes":       {{0, 7, 0, 0, 3, 0}, {10 * ms, 7, 7, 0, 8, 2}, {20 * ms, 7, 9, 0, 40, 5}},
		"unless more callers come": {{0, 7, 0, 0, 1, 0}, {500 * ms, 8, 7, 0, 1, 0}, {501 * ms, 9, 8, 0, 1, 5}},
		"unless pods were coming":  {{0, 7, 7, 0, 1, 5}},
		"again in the next":        {{0, 7, 0, 0, 1, 0}, {5000 * ms, 0, 0, 0, 1, 5}, {6000 * ms, 7, 5, 0, 1, 0}},
	} {
		var s Size
		s.Started(time.Second)
		for _, step := range steps {
			p := Pool{Target: 5, Nodes: step.nodes}
			p.Claims[quota.Cold], p.Stocks[Current].Starting = step.waiting, step.starting
			s.LateLoad(step.loading)
			if n, until := s.Refill(time.Hour+step.at, &p); n != step.want || (n < p.Target) != (until > time.Hour+step.at) {
				t.Errorf("%s: at %+v the refill is %d, until %v", name, step, n, until)
			}
			s.LateLoad(-step.loading)
		}
	}
}

func TestAPodKeptForCallersWhoGaveUpDoesNotShieldTrials(t *testing.T) {
	for trials, want := range []bool{true, false, false} {
		p := Pool{Kept: 1}
		p.Stocks[Current].Starting, p.Claims[quota.Trial] = trials+1, trials
		if _, _, kept, _ := p.Spare(); kept != want {
			t.Errorf("with %d trials, the spare pod is kept: %v, want %v", trials, kept, want)
		}
	}
}
