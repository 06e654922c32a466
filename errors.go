package poolmgr

import "errors"

// Errors that a Manager returns, wrapped with the function's name and the cause. Test for them
// with [errors.Is].
var (
	// ErrClosed means that Close has been called.
	ErrClosed = errors.New("manager is closed")
	// ErrInvalid means that an argument is wrong. The message names the field.
	ErrInvalid = errors.New("invalid argument")
	// ErrUnknownEnvironment means that the environment was never set, or has been removed.
	ErrUnknownEnvironment = errors.New("unknown environment")
	// ErrOverloaded means that the call would have had to wait in a queue that is full.
	ErrOverloaded = errors.New("overloaded")
	// ErrQuota means that the function's tenant is at its [Quota]. The message names the limit.
	ErrQuota = errors.New("tenant is at its quota")
	// ErrCannotStart means that no pod can be had for a reason that has lasted, such as a
	// missing image, a quota or an outage. The Manager goes on trying.
	ErrCannotStart = errors.New("no pod can start")
	// ErrLoadFailed means that the function could not be loaded, and then wraps the Specializer's
	// error, or that its pods keep being lost just after they load. Calls that need a new pod get
	// it at once until a back-off has passed.
	ErrLoadFailed = errors.New("function failed to load")
	// ErrNoPod means that [Function.ExistingOnly] was set and the function has no pod. For
	// one of the last 10,000 Stateful functions to have lost theirs, an [EndError] says how.
	ErrNoPod = errors.New("function has no pod")
	// ErrPodElsewhere takes the place of ErrNoPod when a Stateful function's pod is with another
	// instance, as during a rolling update. Its state is not lost: try later, or try that instance.
	// With [Config.Peers] any call for such a function gets it. So does one for a function that is
	// Stateful or has a MaxPods, while its home is alive but cannot be reached.
	ErrPodElsewhere = errors.New("function's pod is with another instance")
	// ErrPodLost is wrapped by [Lease.Err] once the lease's pod is gone.
	ErrPodLost = errors.New("pod was lost")
	// ErrNodeSilent is wrapped too if that is because the pod's node does not answer. A Stateful pod
	// is kept then, and serves again if its node comes back.
	ErrNodeSilent = errors.New("its node does not answer")
)

// Errors that a [Specializer] wraps to say what kind of failure it met, as in
//
//	fmt.Errorf("%w: %w", poolmgr.ErrNotStarted, err)
//
// An error that wraps neither blames the function.
var (
	// ErrNotStarted means that the pod is surely untouched, as when the connection was
	// refused. The Manager calls the Specializer again with the same pod, first within
	// milliseconds. Never use it if the request may have arrived.
	ErrNotStarted = errors.New("specialization did not start")
	// ErrBadPod means that the pod is suspect, as when the connection broke in mid-call. The
	// Manager deletes it and tries another, up to three in all.
	ErrBadPod = errors.New("bad pod")
)
