package sim

import (
	"context"
	"slices"
	"time"

	"github.com/poolmgr/poolmgr"
)

// A call is how one caller behaves.
type call struct {
	patience     time.Duration
	cancels      bool // it has no deadline, and cancels when its patience ends
	existingOnly bool
	hold         time.Duration
	discards     bool
	endsTwice    bool
}

func (w *world) newCall(d dice) call {
	return call{
		patience:     oneOf(d, d.between(time.Millisecond, 2*time.Second), 5*time.Second, 30*time.Second),
		cancels:      d.chance(0.3),
		existingOnly: d.chance(0.04),
		hold:         oneOf(d, 0, d.between(time.Millisecond, time.Second), d.between(time.Second, shortestDrain), d.between(time.Second, 2*longestDrain)),
		discards:     d.chance(0.06),
		endsTwice:    d.chance(0.2),
	}
}

// ask makes an Acquire or a Lookup, and checks how it fails.
func (in *instance) ask(f *function, c call, do func(context.Context, poolmgr.Function) error) (moment, error) {
	fn, start, warm := f.Function, in.moment(), in.surelyWarm(f)
	fn.ExistingOnly = c.existingOnly
	ctx, cancel := context.WithTimeout(context.Background(), c.patience)
	defer cancel()
	passed := ctx
	if c.cancels {
		var giveUp context.CancelFunc
		passed, giveUp = context.WithCancel(context.Background())
		defer giveUp()
		defer context.AfterFunc(ctx, giveUp)()
	}
	var err error
	in.log("%v asks for %v", in, f)
	me := in.joinQueue(f, c)
	if f.Tenant != "" {
		in.after(time.Nanosecond, func() { in.checkWaiters(f.Tenant) })
	}
	in.unlocked(func() { err = do(passed, fn) })
	me.left = in.moment()
	if in.crashed {
		return start, errCrashed
	}
	in.checkPrompt(ctx, "a request", 0)
	in.checkOrder(f, me, err == nil)
	in.checkWarm(warm, start, err)
	if err != nil {
		in.log("%v is refused: %.200v", in, err)
		in.checkRefusal(passed, fn, err)
	}
	return start, err
}

// acquire runs one request from start to end.
func (in *instance) acquire(f *function, c call) error {
	var lease *poolmgr.Lease
	start, err := in.ask(f, c, func(ctx context.Context, fn poolmgr.Function) (err error) {
		lease, err = in.manager.Acquire(ctx, fn)
		return err
	})
	if err != nil {
		in.unlocked(lease.Release)
		return err
	}
	p := in.named[lease.Pod().Name]
	r := &request{by: in, as: in.asOwnerOf(p), began: in.now(), end: in.now() + c.hold}
	in.log("%v leases %v for %v, to hold %v", in, p, f, c.hold)
	in.checkUse(p, f, lease.Address(), start)
	p.requests = append(p.requests, r)
	in.checkLease(p, f, start)
	in.touches[f] = lease.Address()

	in.sleep(c.hold)
	if in.awake() {
		in.checkDone(p, lease)
	}
	p.requests = slices.DeleteFunc(p.requests, func(other *request) bool { return other == r })
	in.log("%v ends a lease on %v (discard: %t)", in, p, c.discards)
	if c.discards {
		in.first(&p.told)
		if r.as == in.asOwnerOf(p) {
			in.reject(p)
		}
		in.unlocked(lease.Discard)
		if r.as == in.asOwnerOf(p) { // or the lease is from before the instance rejoined
			in.ban(p, 3, discarded)
		}
	} else {
		in.unlocked(lease.Release)
	}
	if c.endsTwice {
		in.unlocked(oneOf(in.luck, lease.Release, lease.Discard))
	}
	return nil
}

// lookup behaves as a host that caches addresses.
func (in *instance) lookup(f *function, c call) error {
	address, start, fn, good := in.touches[f], in.moment(), f.Function, false
	in.unlocked(func() { good = in.manager.Touch(fn, address) })
	if !good {
		var err error
		start, err = in.ask(f, c, func(ctx context.Context, fn poolmgr.Function) (err error) {
			address, err = in.manager.Lookup(ctx, fn)
			return err
		})
		if err != nil {
			return err
		}
	}
	if in.crashed {
		return errCrashed
	}
	in.touches[f] = address
	p := in.podAt(address, f)
	if p == nil {
		in.violate(1, "%v gave %s for %v, where none of its pods has loaded that", in, address, f)
		return nil
	}
	in.log("%v looks up %v for %v (touch: %t)", in, p, f, good)
	in.checkUse(p, f, address, start)
	p.lookedUp, p.lookupBy = in.moment(), in
	in.reached[addressGiven]++
	return nil
}

// podAt returns the pod that the instance must have meant by an address, which several may have had.
func (in *instance) podAt(address string, f *function) (found *pod) {
	for _, p := range in.pods {
		if p.address == address && p.function == f && p.loaded && in.owns(p) &&
			(found == nil || p.sound() || in.unfit[found].happened() && !found.sound()) {
			found = p
		}
	}
	return found
}
