package poolmgr

import (
	"fmt"

	"github.com/poolmgr/poolmgr/internal/claim"
	"github.com/poolmgr/poolmgr/internal/quota"
)

// A tenancy is one function's place under its tenant's quota. The function gets a seat there
// first, and only then claims a pod. It is nil for a function with no tenant, and its methods allow for that.
type tenancy struct {
	tenant   *tenant
	function *function
	want     *quota.Want
	seats    []*quota.Seat // that have no pod yet
	spare    *quota.Offer  // of the last of those, whose pod may never come
	waiters  int           // as counted in the tenant's
}

// tenancyClasses leaves out Trial: what a tenant's new functions cost its old ones is its own business.
var tenancyClasses = map[claim.Line]quota.Class{claim.Cold: quota.Cold, claim.Trial: quota.Cold, claim.Spread: quota.Spread, claim.Ahead: quota.Ahead}

func newTenancy(t *tenant, f *function) *tenancy {
	ty := &tenancy{tenant: t, function: f}
	ty.want, ty.spare = t.account.NewWant(ty), t.account.NewOffer(ty)
	t.functions.Set(f, f)
	return ty
}

// limit cuts what the function would claim down to its seats, and asks for those that it lacks.
func (ty *tenancy) limit(more, roll claim.Demand) (claim.Demand, claim.Demand) {
	if ty == nil {
		return more, roll
	}
	t, f := ty.tenant, ty.function
	if ty.limitWaiters(); t.cfg.Quota == nil {
		return more, roll
	}
	class, needsSeats := tenancyClasses[more.Line]
	forMore, forRoll := 0, 0
	if needsSeats {
		forMore = more.Pods
	}
	if roll.Line == claim.Roll {
		forRoll = roll.Pods
	}
	for len(ty.seats) > forMore+forRoll || len(ty.seats) > 0 && ty.over() {
		ty.popSeat().Free()
	}
	if len(ty.seats) > forMore {
		ty.spare.Set(quota.Spare, quota.SpareRank(quota.Roll))
	} else if len(ty.seats) > 0 {
		ty.spare.Set(quota.Spare, quota.SpareRank(class))
	}
	request := quota.Request{Class: class, Pods: forMore + forRoll - len(ty.seats)}
	if forMore <= len(ty.seats) {
		request.Class = quota.Roll
	}
	if request.Pods+ty.waiters > 0 {
		f.task.MarkDirtyAt(t.now + quotaLasts) // the host may raise it
		switch fresh := t.fresh(f); {
		case fresh && !t.known && request.Pods > 0:
			f.refuse(fmt.Errorf("%w: Config.Quota failed: %v", ErrCannotStart, t.err))
			fallthrough
		case !fresh && ty.want.Pods() == 0:
			request.Pods = 0
		}
	}
	if ty.want.Set(request); needsSeats {
		more.Pods = min(more.Pods, len(ty.seats))
	}
	if forRoll > 0 && len(ty.seats) <= forMore {
		if roll.Line = claim.Swap; ty.want.HasRoom() {
			roll = claim.Demand{} // its seat is on the way
		}
	}
	return more, roll
}

// limitWaiters counts the function's waiters, and fails its latest while the tenant has too many.
func (ty *tenancy) limitWaiters() {
	t, f := ty.tenant, ty.function
	others := t.waiters - ty.waiters
	if most := t.quota.MaxWaiters; most > 0 && f.waiters.len() > max(most-others, 0) {
		f.trimWaiters(max(most-others, 0), fmt.Errorf("%w: %d of its callers are waiting (Quota.MaxWaiters)", ErrQuota, most))
	}
	t.countWaiters(ty.waiters, f.waiters.len())
	ty.waiters = f.waiters.len()
}

// full reports whether so many of the tenant's functions have waiters, for whom its quota may leave no other line.
func (ty *tenancy) full(most int) bool {
	return ty != nil && ty.tenant.quota.MaxPods > 0 && ty.tenant.queues >= most
}

func (ty *tenancy) popSeat() *quota.Seat {
	seat := ty.seats[len(ty.seats)-1]
	ty.seats = ty.seats[:len(ty.seats)-1]
	ty.spare.Withdraw()
	return seat
}

// yield gives the spare seat up, for a more urgent want.
func (ty *tenancy) yield() {
	ty.popSeat().Free()
	ty.function.task.MarkDirty()
}

// grant takes a seat, for which the tenant has room.
func (ty *tenancy) grant() {
	seat := new(quota.Seat)
	ty.tenant.account.Admit(seat, nil)
	ty.seats = append(ty.seats, seat)
	ty.function.task.MarkDirty()
}

// deny fails the callers that no pod is on its way for, since no room can be made for one.
func (ty *tenancy) deny() {
	ty.want.Set(quota.Request{})
	if f := ty.function; len(ty.seats)+f.loading.Len() == 0 {
		f.refuseNew(fmt.Errorf("%w: it may have %d pods, and none can make room (Quota.MaxPods)", ErrQuota, ty.tenant.quota.MaxPods))
	}
}

// seat counts a pod that has become the function's. One that was adopted counts even if there is no room.
func (ty *tenancy) seat(p *pod) {
	if ty == nil {
		return
	}
	if len(ty.seats) == 0 {
		ty.grant()
	}
	p.seat.Pair(ty.popSeat())
	ty.tenant.account.Shed()
	ty.tenant.task.MarkDirty()
}

// over reports whether the tenant is beyond its quota, as after an adoption, so that the function's seats are void.
func (ty *tenancy) over() bool { return ty != nil && ty.tenant.cap.Over() }

// waits reports whether the function waits for its tenant's quota.
func (ty *tenancy) waits() bool {
	return ty != nil && len(ty.seats) == 0 && (ty.want.Pods() > 0 || !ty.tenant.known && ty.tenant.postponed.Get(ty.function) != nil)
}

// end reports whether the function, which has nothing left, was its tenant's last.
func (ty *tenancy) end() bool {
	if ty == nil {
		return false
	}
	t := ty.tenant
	ty.limit(claim.Demand{}, claim.Demand{})
	t.functions.Delete(ty.function)
	if t.postponed.Delete(ty.function); t.functions.Len() == 0 {
		t.task.End()
	}
	return t.functions.Len() == 0
}
