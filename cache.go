package poolmgr

import (
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/poolmgr/poolmgr/internal/claim"
	"github.com/poolmgr/poolmgr/internal/identity"
	"github.com/poolmgr/poolmgr/internal/shrink"
)

// cache is the one cache of specialized pods. It finds a function, which holds its pods, leases
// and waiters. Touch finds one of those pods by its address, and the watch drops one by its name
// through the fleet, which points at the same pod. So there is nothing to keep in step.
//
// A function that has none of those is dormant. It stays for a while if there is something to
// remember: that it works, how it failed, or when it is called.
type cache struct {
	*shared
	room      *room
	functions sync.Map                         // from a key's parts to *function; read with no lock
	byName    shrink.Map[[2]string, *function] // by tenant and name: the first of a list
	tenants   shrink.Map[string, *tenant]
	// Dormant functions. Those with a keep-alive history are apart, so that a flood of other
	// names cannot push them out.
	recent, histories memory
}

// A filing is where the cache keeps a function.
type filing struct {
	before, after *function // of the same name
	memory        *memory   // nil unless it is dormant
}

// A memory holds dormant functions, up to a number and each for a time.
type memory struct {
	until    *simplelru.LRU[*function, instant]
	capacity int
	lasts    time.Duration
}

// How many dormant functions are kept, and for how long: any, and those with a keep-alive history.
const (
	recentFunctions         = 10_000
	recentFor, historiesFor = 10 * time.Minute, 24 * time.Hour
)

// newLRU needs a size of at least 1.
func newLRU[K comparable, V any](size int) *simplelru.LRU[K, V] {
	lru, _ := simplelru.NewLRU[K, V](size, nil)
	return lru
}

func newMemory(capacity int, lasts time.Duration) memory {
	return memory{newLRU[*function, instant](capacity), capacity, lasts}
}

func newCache(s *shared, r *room) *cache {
	histories := 1
	if s.cfg.KeepAlive != nil {
		histories = s.cfg.KeepAlive.capacity()
	}
	return &cache{shared: s, room: r, recent: newMemory(recentFunctions, recentFor), histories: newMemory(histories, historiesFor)}
}

// find returns a function or nil. It needs no lock.
func (c *cache) find(k key) *function {
	found, _ := c.functions.Load(k.Parts())
	f, _ := found.(*function)
	return f
}

// all yields every function. It needs no lock.
func (c *cache) all(yield func(*function) bool) {
	c.functions.Range(func(_, f any) bool { return yield(f.(*function)) })
}

// selected returns the functions of a selection that has a tenant or a name.
func (c *cache) selected(which identity.Selection) (found []*function) {
	if t := c.tenants.Get(which.Tenant); t != nil && which.Name == "" {
		found = slices.Collect(t.functions.Values())
	}
	for f := c.byName.Get([2]string{which.Tenant, which.Name}); f != nil; f = f.filing.after {
		found = append(found, f)
	}
	return slices.DeleteFunc(found, func(f *function) bool { return !which.Covers(f.key) })
}

// get returns a function, which it makes if need be.
func (c *cache) get(p *pool, k key) *function {
	f := c.find(k)
	if f == nil {
		f = &function{key: k.Clone(), pool: p, exact: c.replicas != nil}
		c.functionAgenda.Enrol(&f.task, f)
		c.functions.Store(f.Parts(), f)
		if f.Tenant != "" {
			f.tenancy = newTenancy(c.tenant(f.Tenant), f)
		}
		if f.filing.after = c.byName.Get(f.fullName()); f.filing.after != nil {
			f.filing.after.filing.before = f
		}
		c.byName.Set(f.fullName(), f)
		if p.join(f); c.replicas != nil {
			c.replicas.homes.of(f).functions.Set(f, f)
		}
	}
	f.task.MarkDirty()
	return f
}

func (c *cache) tenant(name string) *tenant {
	if c.tenants.Get(name) == nil {
		c.tenants.Set(name, newTenant(c.shared, c.room, name))
	}
	return c.tenants.Get(name)
}

func (f *function) fullName() [2]string { return [2]string{f.Tenant, f.Name} }

// file wakes a function, makes it dormant or forgets it, according to what it has now.
func (c *cache) file(f *function) {
	mem := f.filing.memory
	if f.counts.Total()+f.waiters.len()+f.floor > 0 || f.claim.Pods > 0 && f.claim.Line != claim.Retry || f.tenancy.waits() {
		if f.filing.memory = nil; mem != nil {
			mem.until.Remove(f)
			f.pool.setAwake(true)
		}
		return
	}
	worthKeeping := (!f.pool.removed || c.replicas != nil) && (f.health.Known() || f.claim.Pods > 0)
	if mem == nil {
		if mem = &c.recent; f.sleep() {
			mem = &c.histories
		}
		f.filing.memory = mem
		if f.pool.setAwake(false); worthKeeping {
			if oldest, _, _ := mem.until.GetOldest(); mem.until.Len() == mem.capacity {
				c.forget(oldest)
			}
			mem.until.Add(f, c.now+mem.lasts)
		}
	}
	if until, _ := mem.until.Peek(f); worthKeeping && c.now < until {
		f.task.MarkDirtyAt(until)
	} else {
		c.forget(f)
	}
}

// forget removes a dormant function. A warm request that has just found it sees no pod.
func (c *cache) forget(f *function) {
	f.filing.memory.until.Remove(f)
	f.task.End()
	if f.pool.leave(f); c.replicas != nil {
		c.replicas.homes.of(f).functions.Delete(f)
	}
	if c.functions.Delete(f.Parts()); f.tenancy.end() {
		c.tenants.Delete(f.Tenant)
	}
	before, after := f.filing.before, f.filing.after
	if after != nil {
		after.filing.before = before
	}
	switch f.filing = (filing{}); {
	case before != nil:
		before.filing.after = after
	case after != nil:
		c.byName.Set(f.fullName(), after)
	default:
		c.byName.Delete(f.fullName())
	}
}
