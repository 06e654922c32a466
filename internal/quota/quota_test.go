package quota

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr/internal/seeded"
)

// The model keeps plain lists, and answers each question by looking through them.
type (
	modelCap struct {
		*Cap
		most    int
		deepest Tier
		busyAt  time.Duration // when it last took a Busy offer
	}
	modelAccount struct {
		*Account
		caps    []*modelCap
		stalled bool
	}
	modelPod struct {
		seat             Seat
		account          *modelAccount
		offered          bool
		leaving, overdue bool
		tier             Tier
		rank             int64
	}
	modelWant struct {
		want    *Want
		account *modelAccount
		Request
	}
	world struct {
		t        *testing.T
		random   *rand.Rand
		quota    Quota
		now      time.Duration
		caps     []*modelCap
		accounts []*modelAccount
		pods     []*modelPod
		wants    []*modelWant

		granted []*modelWant
		victims int
	}
)

// newWorld has caps as a Manager does: one for each account, one for all, and one for all that
// takes only spare pods.
func newWorld(t *testing.T, random *rand.Rand, accounts int) *world {
	w := &world{t: t, random: random, now: time.Hour}
	newCap := func(deepest Tier) *modelCap {
		w.caps = append(w.caps, &modelCap{Cap: w.quota.NewCap(deepest), most: NoLimit, deepest: deepest})
		return w.caps[len(w.caps)-1]
	}
	instance, shallow := newCap(Busy), newCap(Spare)
	for range accounts {
		own := newCap(Busy)
		w.accounts = append(w.accounts, &modelAccount{Account: w.quota.NewAccount(own.Cap, instance.Cap, shallow.Cap), caps: []*modelCap{own, instance, shallow}})
	}
	return w
}

func (c *modelCap) limitTo(most int) {
	c.most = most
	c.SetLimit(most)
}

func (w *world) newWant(a *modelAccount, r Request) *modelWant {
	want := &modelWant{account: a}
	want.want = a.NewWant(want)
	want.set(r)
	w.wants = append(w.wants, want)
	return want
}

func (want *modelWant) set(r Request) {
	want.Request = r
	want.want.Set(r)
}

func (w *world) admit(a *modelAccount) *modelPod {
	p := &modelPod{account: a}
	a.Admit(&p.seat, p)
	w.pods = append(w.pods, p)
	return p
}

func (p *modelPod) offer(tier Tier, rank int64) {
	p.offered, p.tier, p.rank = true, tier, rank
	p.seat.Set(tier, rank)
}

func (p *modelPod) leave() {
	p.offered, p.leaving = false, true
	p.seat.Leave()
}

func (w *world) free(p *modelPod) {
	p.seat.Free()
	p.account.stalled = false
	w.pods = slices.DeleteFunc(w.pods, func(other *modelPod) bool { return other == p })
}

func (w *world) freeLeavers() {
	for _, p := range slices.Clone(w.pods) {
		if p.leaving {
			w.free(p)
		}
	}
}

func (w *world) under(c *modelCap) (pods []*modelPod) {
	for _, p := range w.pods {
		if slices.Contains(p.account.caps, c) {
			pods = append(pods, p)
		}
	}
	return pods
}

func (w *world) blockers(want *modelWant) (caps []*modelCap) {
	for _, c := range want.account.caps {
		if c.Cap != want.Exempt && c.most != NoLimit && len(w.under(c)) >= c.most {
			caps = append(caps, c)
		}
	}
	return caps
}

// coming counts the pods whose room is promised to a want. The API does not show that.
func (w *world) coming(want *modelWant) (n int) {
	for _, p := range w.pods {
		if p.seat.heir == want.want {
			n++
		}
	}
	return n
}

// mayTake is the rule of who yields to whom, by what is given up.
func (w *world) mayTake(want *modelWant, c *modelCap, p *modelPod) bool {
	among := func(classes ...Class) bool { return slices.Contains(classes, want.Class) }
	switch {
	case p.account.stalled || want.Class == Refill:
		return false
	case p.leaving:
		return !p.overdue && p.seat.heir == nil
	case !p.offered || p.tier > c.deepest:
		return false
	case p.tier == Spare:
		serves := Class(-p.rank)
		return serves > max(want.Class, Cold) && (want.Class != Ahead || serves == Useless) && (c.deepest > Spare || serves > Trial)
	case p.tier == Idle && want.Class == Trial:
		needed := 2 * time.Second
		for range want.Doubts + w.coming(want) - 1 {
			needed *= 4
		}
		return w.now-time.Duration(p.rank) >= needed
	case p.tier == Idle && want.Class == Spread:
		return w.now-time.Duration(p.rank) >= 2*time.Second
	case p.tier == Idle:
		return among(Session, Cold, Spread)
	case p.tier == Busy:
		return among(Cold) && w.now-c.busyAt >= 250*time.Millisecond
	}
	return among(Session, Cold)
}

func (w *world) reachable(want *modelWant, c *modelCap) []*modelPod {
	return slices.DeleteFunc(w.under(c), func(p *modelPod) bool { return !w.mayTake(want, c, p) })
}

// run carries out every step, and checks each.
func (w *world) run(mayYield bool) {
	for range 1000 {
		step, ok := w.quota.Next(w.now, mayYield)
		if !ok {
			w.checkRest(mayYield)
			return
		}
		want := step.Want.Owner.(*modelWant)
		if step.Offer == nil {
			w.grant(want)
		} else if mayYield {
			w.evict(want, step.Offer.Owner.(*modelPod))
		} else {
			w.t.Fatal("an offer was taken although nothing may yield")
		}
	}
	w.t.Fatal("the steps do not end")
}

func (w *world) grant(want *modelWant) {
	if want.Pods == 0 || len(w.blockers(want)) > 0 {
		w.t.Fatalf("%+v was granted under %d full caps", want.Request, len(w.blockers(want)))
	}
	for _, other := range w.wants {
		if other.Pods > 0 && other.Class < want.Class && len(w.blockers(other)) == 0 {
			w.t.Fatalf("%+v went before %+v", want.Request, other.Request)
		}
	}
	want.Pods--
	w.granted = append(w.granted, want)
	w.admit(want.account)
}

func (w *world) evict(want *modelWant, victim *modelPod) {
	if w.coming(want) >= want.Pods {
		w.t.Fatalf("%+v took a victim with %d pods on their way out for it", want.Request, w.coming(want))
	}
	cheaper := func(p *modelPod) bool {
		return p.leaving || cmp.Or(cmp.Compare(p.tier, victim.tier), cmp.Compare(p.rank, victim.rank)) < 0
	}
	if !slices.ContainsFunc(w.blockers(want), func(c *modelCap) bool {
		pods := w.reachable(want, c)
		return slices.Contains(pods, victim) && !slices.ContainsFunc(pods, cheaper)
	}) {
		w.t.Fatalf("at %v, %+v took tier %d, rank %d: not the cheapest that it may take under a full cap", w.now, want.Request, victim.tier, victim.rank)
	}
	for _, c := range w.caps {
		if c.Cap.busyAt > w.now && c.Cap.busyAt-pace > c.busyAt { // a step does not say which cap took it
			c.busyAt = w.now
		}
	}
	w.victims++
	victim.leave()
}

func (w *world) checkRest(mayYield bool) {
	for _, c := range w.caps {
		if c.Used() != len(w.under(c)) {
			w.t.Fatalf("a cap counts %d of its %d pods", c.Used(), len(w.under(c)))
		}
	}
	_, timed := w.quota.Deadline()
	for _, want := range w.wants {
		blockers := w.blockers(want)
		switch {
		case want.want.Pods() != want.Pods || want.want.HasRoom() != (len(blockers) == 0):
			w.t.Fatalf("%+v under %d full caps: Pods is %d, HasRoom is %v", want.Request, len(blockers), want.want.Pods(), want.want.HasRoom())
		case want.Pods == 0:
		case len(blockers) == 0:
			w.t.Fatalf("%+v has room, and was left waiting", want.Request)
		case !mayYield || w.coming(want) >= want.Pods:
		case !slices.ContainsFunc(blockers, func(c *modelCap) bool {
			// What time alone has brought within reach may wait for the deadline.
			return !slices.ContainsFunc(w.reachable(want, c), func(p *modelPod) bool {
				return !timed || p.leaving || p.tier != Busy && (p.tier != Idle || want.Class != Trial && want.Class != Spread)
			})
		}):
			w.t.Fatalf("%+v could take an offer under each of its %d full caps, and was left waiting", want.Request, len(blockers))
		}
	}
}

func (w *world) randomEvent() {
	r := w.random
	switch event := r.IntN(14); {
	case event < 3:
		request := Request{Class: Class(r.IntN(int(Useless))), Pods: r.IntN(4), Doubts: 1 + r.IntN(3)}
		seeded.Pick(r, w.wants...).set(Request{request.Class, request.Pods, request.Doubts, seeded.Pick(r, nil, w.caps[1].Cap)})
	case event == 3:
		seeded.Pick(r, w.caps...).limitTo(r.IntN(12) - 1)
	case event == 4:
		w.now += seeded.UpTo(r, seeded.Pick(r, 200*time.Millisecond, 5*time.Second))
	case event == 5 || len(w.pods) == 0:
		w.admit(seeded.Pick(r, w.accounts...))
	default:
		switch p := seeded.Pick(r, w.pods...); {
		case p.leaving && event == 6:
			p.overdue, p.account.stalled = true, true
			p.seat.Overdue()
		case p.leaving || event == 6:
			w.free(p)
		case event == 7:
			p.leave()
		case event == 8:
			p.offered = false
			p.seat.Withdraw()
		case event < 11:
			p.offer(Spare, SpareRank(Class(r.IntN(int(Useless)+1))))
		default:
			p.offer(seeded.Pick(r, Idle, Idle, Awaited, Floor, Busy), int64(w.now-seeded.UpTo(r, 12*time.Second)))
		}
	}
}

func TestEveryStepFollowsTheRulesAndNoneIsLeftOut(t *testing.T) {
	seeded.Run(t, 100, func(t *testing.T, random *rand.Rand) {
		w := newWorld(t, random, 1+random.IntN(4))
		w.caps[0].limitTo(1 + random.IntN(10))
		for range 1 + random.IntN(6) {
			w.newWant(seeded.Pick(random, w.accounts...), Request{})
		}
		for range 200 {
			for range 1 + random.IntN(3) {
				w.randomEvent()
			}
			w.run(random.IntN(8) > 0)
		}

		for _, want := range w.wants {
			want.set(Request{})
		}
		for len(w.pods) > 0 {
			w.free(w.pods[0])
		}
		w.now += time.Second
		w.run(true)
		left := w.quota.ready.Len() + w.quota.changed.Len() + w.quota.crowded.Len() + w.quota.later.Len()
		for _, c := range w.caps {
			for tier := range tiers {
				left += c.offers[tier].Len()
			}
		}
		if left > 0 {
			t.Errorf("%d items are left with no pod and no want", left)
		}
	})
}

func TestWantsOfAClassTakeTurns(t *testing.T) {
	seeded.Run(t, 100, func(t *testing.T, random *rand.Rand) {
		w, class := newWorld(t, random, 2+random.IntN(4)), Class(random.IntN(int(Useless)))
		w.caps[0].limitTo(1 + random.IntN(4))
		for _, a := range w.accounts {
			w.newWant(a, Request{Class: class, Pods: 100})
		}
		w.run(true)
		way := random.IntN(3)
		for range 30 {
			switch p := seeded.Pick(random, w.pods...); {
			case way == 0:
				w.free(p)
			case way == 1 || class == Refill:
				p.leave()
			default:
				p.offer(Spare, SpareRank(Useless))
			}
			want := seeded.Pick(random, w.wants...)
			want.set(Request{Class: class, Pods: 50 + random.IntN(50)}) // asking again costs no turn, and gains none
			w.run(true)
			w.freeLeavers()
			w.run(true)
		}
		for i, want := range w.granted {
			if want != w.wants[i%len(w.wants)] {
				t.Fatalf("class %d: grant %d went to want %d of %d", class, i, slices.Index(w.wants, want), len(w.wants))
			}
		}
	})
}

func TestNoMorePodsYieldThanWereAskedFor(t *testing.T) {
	seeded.Run(t, 100, func(t *testing.T, random *rand.Rand) {
		w, asked := newWorld(t, random, 3), 0
		w.caps[0].limitTo(20)
		for range 20 {
			w.admit(seeded.Pick(random, w.accounts...)).offer(Idle, int64(seeded.UpTo(random, time.Minute)))
		}
		for _, a := range w.accounts {
			asked += w.newWant(a, Request{Class: seeded.Pick(random, Session, Cold, Spread, Trial), Pods: random.IntN(5), Doubts: 1}).Pods
			w.run(true)
		}
		for range 200 { // deletes end one at a time, in any order
			if p := seeded.Pick(random, w.pods...); p.leaving {
				w.free(p)
				w.run(true)
			}
		}
		w.freeLeavers()
		if w.run(true); w.victims != asked || len(w.granted) != asked {
			t.Errorf("%d pods were asked for, %d yielded and %d were granted", asked, w.victims, len(w.granted))
		}
	})
}

func TestATrialGetsAPodSoonAfterItHasBeenIdleLongEnough(t *testing.T) {
	for i, needed := range []time.Duration{2 * time.Second, 8 * time.Second, 32 * time.Second} {
		w := newWorld(t, nil, 2)
		w.caps[0].limitTo(1)
		began := w.now
		w.admit(w.accounts[0]).offer(Idle, int64(began))
		w.newWant(w.accounts[1], Request{Class: Trial, Pods: 1, Doubts: i + 1})
		for w.run(true); w.victims == 0; w.run(true) {
			at, ok := w.quota.Deadline()
			if !ok || at <= w.now {
				t.Fatalf("the deadline is %v, %v at %v", at, ok, w.now)
			}
			w.now = at
		}
		if idle := w.now - began; idle < needed || idle > needed+time.Second/2 {
			t.Errorf("%d doubts: the pod yielded after %v, want %v", i+1, idle, needed)
		}
	}
}

func TestADoubtedTrialDoesNotGetThePodThatYieldedToAnother(t *testing.T) {
	w := newWorld(t, nil, 3)
	w.caps[0].limitTo(4)
	for range 4 {
		w.admit(w.accounts[0]).offer(Idle, int64(w.now-3*time.Second))
	}
	w.newWant(w.accounts[1], Request{Class: Trial, Pods: 3, Doubts: 5})
	trusted := w.newWant(w.accounts[2], Request{Class: Trial, Pods: 1, Doubts: 1})
	w.run(true)
	w.freeLeavers()
	if w.run(true); w.victims != 1 || !slices.Equal(w.granted, []*modelWant{trusted}) {
		t.Errorf("%d pods yielded and %d were granted, want one, to the trial that could reach it", w.victims, len(w.granted))
	}
}

func TestAWantLooksElsewhereWhenADeleteHangs(t *testing.T) {
	w := newWorld(t, nil, 3)
	w.caps[0].limitTo(3)
	hanging, beside, other := w.admit(w.accounts[0]), w.admit(w.accounts[0]), w.admit(w.accounts[1])
	want := w.newWant(w.accounts[2], Request{Class: Cold, Pods: 1})
	if w.run(true); !w.accounts[0].Starves() || !want.want.Hopeless(Cold) {
		t.Error("with nothing on offer, the want should starve")
	}
	hanging.offer(Spare, SpareRank(Refill))
	beside.offer(Idle, 2)
	other.offer(Idle, 3)
	if !w.caps[0].CanYield(Cold) || w.caps[0].CanYield(Ahead) {
		t.Error("a pool's spare pod should yield to a cold start, and not to a floor")
	}
	if w.run(true); w.accounts[0].Starves() || want.want.Hopeless(Cold) {
		t.Error("the want starves with room on its way")
	}
	hanging.overdue, hanging.account.stalled = true, true
	hanging.seat.Overdue()
	if w.run(true); beside.leaving || !other.leaving {
		t.Error("the next victim is not the other account's")
	}
}

func TestBusyPodsYieldOneAtATime(t *testing.T) {
	w := newWorld(t, nil, 2)
	w.caps[0].limitTo(3)
	for range 3 {
		w.admit(w.accounts[0]).offer(Busy, 0)
	}
	w.newWant(w.accounts[1], Request{Class: Cold, Pods: 3})
	for want := 1; want <= 3; want++ {
		if w.run(true); w.victims != want {
			t.Fatalf("%d pods have yielded, want %d", w.victims, want)
		}
		w.now, _ = w.quota.Deadline()
	}
}

func TestACapThatWasOverfilledShedsItsCheapestPodsAndNoMore(t *testing.T) {
	w := newWorld(t, nil, 1)
	w.caps[0].limitTo(2)
	for rank := range int64(4) {
		w.admit(w.accounts[0]).offer(Idle, rank)
	}
	if _, ok := w.quota.Next(w.now, true); ok {
		t.Fatal("a cap that was merely lowered sheds")
	}
	w.accounts[0].Shed()
	var shed []int64
	for step, ok := w.quota.Next(w.now, true); ok; step, ok = w.quota.Next(w.now, true) {
		p := step.Offer.Owner.(*modelPod)
		shed = append(shed, p.rank)
		if p.leave(); len(shed) == 1 { // it turns out to be busy
			p.seat.Stay()
		}
	}
	if want := []int64{0, 1, 2}; !slices.Equal(shed, want) {
		t.Errorf("it asked for the pods %v, want %v", shed, want)
	}
}
