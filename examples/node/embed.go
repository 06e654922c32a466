// Package node holds the example Node runtime, so that a Go program can run it from anywhere.
// Functions written for it keep working in later releases.
package node

import _ "embed" // for runtime

//go:embed runtime.cjs
var runtime string

// Command returns the Command of a local.Template that runs the runtime with the given Node: an
// absolute path, or a name in the pod's PATH. That must be Node 20.19, 22.12 or later.
func Command(node string) []string {
	// It is saved in the pod's folder first, since "node -e" would give functions other globals than a script has.
	return []string{"/bin/sh", "-c", `printf %s "$1" >.runtime.cjs && exec "$0" .runtime.cjs`, node, runtime}
}
