package loader

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/install"
	"github.com/poolmgr/poolmgr/internal/specialize"
)

// OnDisk is a Specializer for runtimes that have the code already, in their image or on a volume.
// It needs no sidecar. The zero value asks for /userfunc/deployarchive by protocol V2.
//
// A 503 counts as [poolmgr.ErrNotStarted], since a mesh's proxy answers so while the runtime boots,
// unless the pod is on the host's own machine.
type OnDisk struct {
	// Protocol is what the runtime speaks. The default is V2.
	Protocol Protocol
	// Locate returns the path of a function's file or folder as the runtime sees it, and its
	// entry point. Either may be empty for the default. It is called as [Config.Source] is,
	// and again after each such 503. It must be nil with V1, which carries neither.
	Locate func(context.Context, poolmgr.Function) (path, entryPoint string, err error)
}

// Specialize tells the pod's runtime to load the function.
func (d OnDisk) Specialize(ctx context.Context, pod backend.Pod, fn poolmgr.Function) error {
	if err := d.Protocol.validate("OnDisk.Protocol"); err != nil {
		return fmt.Errorf("loader: %w", err)
	}
	if d.Protocol == V1 && d.Locate != nil {
		return errors.New("loader: OnDisk.Locate cannot be used with V1")
	}
	runtime, err := connect(ctx, pod)
	if err != nil {
		return report(err, Code{})
	}
	defer runtime.Close()
	runtime.MayBeProxy = pod.Dir == ""

	req := specialize.Request{V1: d.Protocol == V1}
	if d.Locate != nil {
		if req.Path, req.EntryPoint, err = d.Locate(ctx, fn); err != nil {
			return hostError{"Locate", err}
		}
	}
	req.Path = cmp.Or(req.Path, "/userfunc/"+install.V2Name)
	return report(runtime.Specialize(ctx, req), Code{})
}
