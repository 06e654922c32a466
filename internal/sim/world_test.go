package sim

import (
	"fmt"
	"math"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

const scope = "sim"

// A world is one seed's cluster and instances, and the true account of what has happened in them.
// Its methods, and those of an instance, expect mu to be held. They let go of it only through
// unlocked, which every wait and every call of a Manager needs.
type world struct {
	mu      sync.Mutex
	tasks   int       // goroutines that have yet to end
	quiet   sync.Cond // there are none
	began   time.Time
	plan    dice // for the one goroutine that takes the steps, so that a seed fixes them
	luck    dice // for all others
	cluster *fake.Backend

	rough        bool          // faults are on
	badCalls     float64       // the share of backend calls that go wrong
	badPods      float64       // of pods that start badly
	badLoads     float64       // of specializations that fail
	spells       map[spell]int // how many of each are on
	quota        int           // the most pods that the backend allows the scope during such a spell
	startTime    time.Duration // if set, every pod takes this long to start, and a tenth of it to load
	madeUp       int           // how many names have been made up
	outageEnded  time.Duration
	outageBegan  time.Duration
	quotas       map[string]poolmgr.Quota // the host's table, by tenant
	functions    []*function
	instances    []*instance
	pods         []*pod // all that there ever were, oldest first
	named        map[string]*pod
	members      map[string]*member // by instance id
	backendCalls int

	ticks     int
	history   []line
	violation string
	reached   map[string]int
}

// A pod is the truth about one pod.
type pod struct {
	name, address string
	record        backend.Record
	owners        []*member // oldest first
	createdAt     time.Duration
	adoptedAt     time.Duration // as a function's, lately
	gone          moment
	dying         bool // it has crashed or is terminating
	stuck         bool // it is blocked or unready until something frees it
	orphan        bool // its create landed after the call had returned
	struck        bool // a spell killed it while it was generic, or just after it had loaded
	forfeit       bool // it was used or adopted by an instance that was cut off and taken for dead

	function  *function // set once a Specializer has been called
	loadBegan time.Duration
	listensAt time.Duration
	touched   bool // a Specializer is running, or has done more than find it not listening
	loaded    bool
	awaited   time.Duration // how long its function's callers had waited when it was claimed

	requests   []*request // those running now
	leased     bool
	firstUse   moment
	lookedUp   moment
	lookupBy   *instance
	unmarked   bool      // it was reserved, and its owner has not heard of a later record
	told       moment    // when the first thing happened that may make it drain
	rejectedBy *instance // who discarded or evicted it, and then had time to record that
	idledOnly  *instance // who deleted it so soon after a Lookup that only idleness excuses it
}

func (p *pod) String() string { return p.name }
func (p *pod) generic() bool  { return p.function == nil }
func (p *pod) sound() bool    { return !p.gone.happened() && !p.dying }

// A member is the truth about one instance id.
type member struct {
	instance *instance
	beatAt   time.Duration // when its latest heartbeat was stored
	dead     moment        // when that was marked dead or deleted
}

// A request is a held lease.
type request struct {
	by         *instance
	as         *member
	began, end time.Duration
}

// A function is one function version, as every instance calls it.
type function struct {
	poolmgr.Function
	fault  string   // how it always fails to load, if it does
	limits []limits // oldest first
}

type limits struct {
	since                time.Duration
	concurrency, maxPods int
}

func (f *function) String() string {
	return f.Tenant + ":" + f.Name + "/" + f.Version + "@" + f.Environment
}

// loosest returns the widest limits that the function has been called with since a time.
func (f *function) loosest(since time.Duration) (l limits) {
	for i := len(f.limits) - 1; i >= 0; i-- {
		l.concurrency, l.maxPods = max(l.concurrency, f.limits[i].concurrency), max(l.maxPods, f.limits[i].maxPods)
		if f.limits[i].since < since {
			break
		}
	}
	return l
}

// A moment orders even what happens at one virtual time. The zero value is never.
type moment struct {
	tick int
	at   time.Duration
}

func (m moment) happened() bool { return m.tick != 0 }

func (w *world) now() time.Duration { return time.Since(w.began) }

func (w *world) moment() moment {
	w.ticks++
	return moment{w.ticks, w.now()}
}

// first sets a moment that has not happened yet.
func (w *world) first(m *moment) {
	if !m.happened() {
		*m = w.moment()
	}
}

// preceded reports whether m surely came before the outcome of a call that began at start and has
// just returned. Virtual time stands still from a Manager's decision until its call returns.
func (w *world) preceded(m, start moment) bool {
	return m.happened() && (m.tick < start.tick || m.at < w.now())
}

// drainBy makes a call that drains the matching pods. Its effects may be seen before it has
// returned, and other pods may come to match while it runs.
func (w *world) drainBy(matches func(*pod) bool, call func()) {
	w.tell(matches)
	w.unlocked(call)
	w.tell(matches)
}

// tell notes a cause for the matching pods to drain.
func (w *world) tell(matches func(*pod) bool) {
	for _, p := range w.pods {
		if matches(p) {
			w.first(&p.told)
		}
	}
}

func (w *world) count(matches func(*pod) bool) (n int) {
	for _, p := range w.pods {
		if matches(p) {
			n++
		}
	}
	return n
}

func (w *world) unlocked(f func()) {
	w.mu.Unlock()
	defer w.mu.Lock()
	f()
}

func (w *world) sleep(d time.Duration) { w.unlocked(func() { time.Sleep(d) }) }

// after runs f in a goroutine of its own, with the lock.
func (w *world) after(d time.Duration, f func()) {
	w.tasks++
	go func() {
		time.Sleep(d)
		w.mu.Lock()
		defer w.mu.Unlock()
		defer w.endTask()
		f()
	}()
}

func (w *world) endTask() {
	if w.tasks--; w.tasks == 0 {
		w.quiet.Broadcast()
	}
}

func (w *world) awaitTasks() {
	for w.tasks > 0 {
		w.quiet.Wait()
	}
}

type line struct {
	at     time.Duration
	format string
	args   []any
}

// log adds to the history, which is formatted only if the seed fails.
func (w *world) log(format string, args ...any) {
	if w.violation == "" {
		w.history = append(w.history, line{w.now(), format, args})
	}
}

// fail keeps the first violation, since the rest tend to follow from it.
func (w *world) fail(rule, format string, args ...any) {
	if w.violation == "" {
		w.violation = rule + ": " + fmt.Sprintf(format, args...)
	}
}

func (w *world) violate(guarantee int, format string, args ...any) {
	w.fail(fmt.Sprint("guarantee ", guarantee), format, args...)
}

// What a run of many seeds must come across.
const (
	leaseGiven     = "leases"
	addressGiven   = "lookups and touches"
	addressReused  = "uses of a pod at a reused address"
	offerAdopted   = "adoptions of an offered pod"
	crashAdopted   = "adoptions from a dead instance"
	leftoverSwept  = "deletes of an old instance's pod"
	liveMarkedDead = "running instances taken for dead"
	usedWhileDead  = "uses by an instance that was cut off and taken for dead"
	drainRanOut    = "deletes under a lease that had had its time"
	capReached     = "creates that filled a cap"
	servedInOutage = "warm requests during an outage"
	landedLate     = "writes that landed late"
	usedUnmarked   = "uses of a pod that was recorded as reserved"

	untriedAtLimit = "loads that gave an untried function all that it may have"
	madeUpLoaded   = "loads of a made-up name"
	typedNilGiven  = "typed nil errors"
	keptFailing    = "failed loads that were a function's fifth in a minute"
	keptDying      = "early deaths that were a function's fifth in a minute"
	keptKilling    = "killed pods that were a pool's fifth in a minute"
	keptLogging    = "log lines that were a failure's ninth in a minute"
	deleteHung     = "deletes that hung with their environment's"
	quotaRefused   = "creates refused by a quota"
	lifeCutShort   = "short lives in a crash loop"
	loopCleanedUp  = "lives that a crash loop cleaned up after"
	lookupHeldUp   = "lookups that waited in vain after an eviction"
	rejectedLeft   = "rejected pods that outlived their instance"
	waitReported   = "specializations that reported a wait"
	servedInOrder  = "callers served while a later one waited"
	besideHot      = "cold starts beside a hot function"
	besideFlood    = "cold starts beside a flood of bad names"
	besideBurst    = "cold starts beside a burst on a bad function"
	besideBroken   = "cold starts beside a broken environment"
	besideStuck    = "cold starts beside hanging deletes"
	contestHeld    = "contests of two environments at a cap"

	quotaFilled   = "pods that filled a tenant's quota"
	quotaYielded  = "pods that only a tenant's quota can have taken"
	quotaDenied   = "callers refused by a tenant's quota"
	waitersFilled = "tenants with all the waiters that they may have"
	labelsSeen    = "loads into a labelled pod"
	lifeEnded     = "pods removed for their age"
	turnAwaited   = "pods that a tenant got after another had had its turn"
)

var milestones = []string{
	leaseGiven, addressGiven, addressReused, offerAdopted, crashAdopted, leftoverSwept,
	liveMarkedDead, usedWhileDead, drainRanOut, capReached, servedInOutage, landedLate, usedUnmarked,
	untriedAtLimit, madeUpLoaded, typedNilGiven, keptFailing, keptDying, keptKilling, keptLogging,
	deleteHung, quotaRefused, lifeCutShort, loopCleanedUp, lookupHeldUp, rejectedLeft, waitReported,
	servedInOrder, besideHot, besideFlood, besideBurst, besideBroken, besideStuck, contestHeld,
	quotaFilled, quotaYielded, quotaDenied, waitersFilled, labelsSeen, lifeEnded, turnAwaited,
}

type dice struct{ *rand.Rand }

func (d dice) chance(p float64) bool { return d.Float64() < p }

// between returns a duration that is as likely to be of one magnitude as of another. It is in
// whole milliseconds, so that things often coincide.
func (d dice) between(least, most time.Duration) time.Duration {
	return time.Duration(float64(least) * math.Pow(float64(most)/float64(least), d.Float64())).Round(time.Millisecond)
}

func oneOf[T any](d dice, choices ...T) T { return choices[d.IntN(len(choices))] }
