// Command host joins controller-runtime and the library, for hack/check-versions to build.
package main

import (
	"log"

	"sigs.k8s.io/controller-runtime/pkg/client/config"

	"github.com/poolmgr/poolmgr/kube"
	_ "github.com/poolmgr/poolmgr/local"
	_ "github.com/poolmgr/poolmgr/metrics"
	_ "github.com/poolmgr/poolmgr/tracing"
)

func main() {
	if _, err := kube.New(kube.Config{REST: config.GetConfigOrDie()}); err != nil {
		log.Fatal(err)
	}
}
