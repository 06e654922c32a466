// Package loader has the Specializers that get a function into a pod.
//
// [New] returns one that asks the host for the function's [Code], puts it on the pod's disk and
// tells the runtime to load it. On Kubernetes it works through the poolmgr-loader sidecar; a pod
// with a folder on the host's own machine needs none. [OnDisk] is for runtimes that have the code
// already. Both speak the protocols of Fission's language images.
package loader

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/identity"
	"github.com/poolmgr/poolmgr/internal/install"
	"github.com/poolmgr/poolmgr/internal/sidecar"
	"github.com/poolmgr/poolmgr/internal/specialize"
)

// Config sets up a loader. Only Source is required.
type Config struct {
	// Source returns a function's code. It is called on a cold start, from many goroutines, and
	// only once the pod's runtime accepts connections. Its error blames the function unless it
	// wraps [poolmgr.ErrNotStarted], which has it called again, or [poolmgr.ErrBadPod].
	// It is also called to learn what to hide in a pod's last lines, so a version's secrets must not change.
	Source func(context.Context, poolmgr.Function) (Code, error)
	// MaxBytes bounds the code's size, both as it arrives and unpacked. The default is 512 MiB.
	MaxBytes int64
	// MaxFiles bounds an archive's files, folders and links together. The default is 100,000.
	MaxFiles int
	// ShareSource lets pods that load one function at the same time share one call of Source. Set it
	// if the answer depends only on the tenant, name, version and environment. The call gets the first
	// load's Function and context values, but no deadline: it is cancelled once every load has left.
	// Its answer is not kept for later loads. The default is a call for each pod.
	ShareSource bool
}

// New returns a Specializer that loads what cfg.Source returns. It goes through the pod's sidecar
// if it has a LoaderAddress, and otherwise writes to its Dir. It holds nothing that needs closing.
// It is also a [poolmgr.Redactor]. The error for a bad Config wraps [poolmgr.ErrInvalid].
func New(cfg Config) (poolmgr.Specializer, error) {
	switch {
	case cfg.Source == nil:
		return nil, fmt.Errorf("loader: %w: Config.Source is required", poolmgr.ErrInvalid)
	case cfg.MaxBytes < 0:
		return nil, fmt.Errorf("loader: %w: Config.MaxBytes cannot be negative", poolmgr.ErrInvalid)
	case cfg.MaxFiles < 0:
		return nil, fmt.Errorf("loader: %w: Config.MaxFiles cannot be negative", poolmgr.ErrInvalid)
	}
	if cfg.ShareSource {
		cfg.Source = (&sharedSource{source: cfg.Source, calls: map[identity.Key]*sourceCall{}}).get
	}
	return &loader{cfg}, nil
}

type loader struct{ cfg Config }

func (l *loader) Specialize(ctx context.Context, pod backend.Pod, fn poolmgr.Function) error {
	// The pod comes first. The Manager retries one that is still starting every few milliseconds,
	// and that must not reach the Source.
	to, err := open(ctx, pod)
	if err != nil {
		return report(err, Code{})
	}
	defer to.Close()

	code, err := l.cfg.Source(ctx, fn)
	if err != nil {
		return hostError{"Source", err}
	}
	manifest, payload, err := code.pack(l.cfg)
	if err != nil {
		return fmt.Errorf("loader: %w", err)
	}
	if deadline, ok := ctx.Deadline(); ok {
		manifest.TimeLeft = time.Until(deadline)
	}
	return report(to.Load(ctx, manifest, payload), code)
}

var _ poolmgr.Redactor = (*loader)(nil)

func (l *loader) Redact(ctx context.Context, fn poolmgr.Function, output string) (string, error) {
	code, err := l.cfg.Source(ctx, fn)
	if err != nil {
		return "", hostError{"Source", err}
	}
	return redactLines([]byte(output), code), nil
}

// A destination is a pod that is ready for a function.
type destination interface {
	Load(ctx context.Context, m *install.Manifest, payload [][]byte) error
	Close()
}

func open(ctx context.Context, pod backend.Pod) (destination, error) {
	if pod.LoaderAddress != "" {
		return sidecar.Open(ctx, pod.LoaderAddress, pod.Token)
	}
	if pod.Dir == "" {
		return nil, errors.New("the pod has neither a sidecar nor a folder; on Kubernetes, use kube.WithLoader on its template")
	}
	dir, err := filepath.Abs(pod.Dir)
	if err != nil {
		return nil, err
	}
	runtime, err := connect(ctx, pod)
	return localPod{runtime, dir}, err
}

func connect(ctx context.Context, pod backend.Pod) (*specialize.Runtime, error) {
	return specialize.Connect(ctx, cmp.Or(pod.DirectAddress, pod.Address))
}

// A localPod does in this process what a sidecar does in a pod.
type localPod struct {
	*specialize.Runtime
	dir string
}

func (p localPod) Load(ctx context.Context, m *install.Manifest, payload [][]byte) error {
	folders := install.Folders{
		Code:    filepath.Join(p.dir, "userfunc"),
		Secrets: filepath.Join(p.dir, "secrets"),
		Configs: filepath.Join(p.dir, "configs"),
	}
	code, err := install.Receive(ctx, folders, m, (*net.Buffers)(&payload))
	if err != nil {
		return err
	}
	req, err := code.Install(ctx)
	if err != nil {
		return err
	}
	return p.Specialize(ctx, req)
}
