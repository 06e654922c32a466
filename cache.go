package poolmgr

import (
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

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
	functions sync.Map // from key to *function; read with no lock
	byName    shrink.Index[string, *function]
	// Dormant functions. Those with a keep-alive history are apart, so that a flood of other
	// names cannot push them out.
	recent, histories memory
}

// A memory holds dormant functions, up to a number and each for a time.
type memory struct {
	until    *simplelru.LRU[*function, instant]
	capacity int
	lasts    time.Duration
}

func newCache(s *shared) *cache {
	newMemory := func(capacity int, lasts time.Duration) memory {
		until, _ := simplelru.NewLRU[*function, instant](capacity, nil) // it fails only for a size below 1
		return memory{until, capacity, lasts}
	}
	histories := 1
	if s.cfg.KeepAlive != nil {
		histories = s.cfg.KeepAlive.capacity()
	}
	return &cache{shared: s, recent: newMemory(10_000, 10*time.Minute), histories: newMemory(histories, 24*time.Hour)}
}

// find returns a function or nil. It needs no lock.
func (c *cache) find(k key) *function {
	found, _ := c.functions.Load(k)
	f, _ := found.(*function)
	return f
}

// all yields every function. It needs no lock.
func (c *cache) all(yield func(*function) bool) {
	c.functions.Range(func(_, f any) bool { return yield(f.(*function)) })
}

// named returns a function's given versions, or all of them, in every environment.
func (c *cache) named(name string, versions []string) []*function {
	return slices.DeleteFunc(c.byName.Get(name), func(f *function) bool {
		return len(versions) > 0 && !slices.Contains(versions, f.version)
	})
}

// get returns a function, which it makes if need be.
func (c *cache) get(p *pool, k key) *function {
	f := c.find(k)
	if f == nil {
		f = &function{key: k.clone(), pool: p}
		c.functionAgenda.enrol(&f.task, f)
		c.functions.Store(f.key, f)
		c.byName.Add(f.name, f)
		p.join(f)
	}
	f.task.markDirty()
	return f
}

// file wakes a function, makes it dormant or forgets it, according to what it has now.
func (c *cache) file(f *function) {
	if !f.dormant() {
		c.wake(f)
		return
	}
	if f.memory == nil {
		mem := &c.recent
		if f.sleep() {
			mem = &c.histories
		}
		f.pool.setAwake(false)
		if f.memory = mem; f.worthRemembering() {
			if mem.until.Len() == mem.capacity {
				oldest, _, _ := mem.until.GetOldest()
				c.forget(oldest)
			}
			mem.until.Add(f, c.now+mem.lasts)
		}
	}
	if until, _ := f.memory.until.Peek(f); c.now < until && f.worthRemembering() {
		f.task.markDirtyAt(until)
	} else {
		c.forget(f)
	}
}

func (c *cache) wake(f *function) {
	if f.memory != nil {
		f.memory.until.Remove(f)
		f.memory = nil
		f.pool.setAwake(true)
	}
}

// forget removes a dormant function. A warm request that has just found it sees no pod.
func (c *cache) forget(f *function) {
	f.memory.until.Remove(f)
	f.task.end()
	f.pool.leave(f)
	c.functions.Delete(f.key)
	c.byName.Remove(f.name, f)
}
