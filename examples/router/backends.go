package main

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"strings"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/examples/node"
	"github.com/poolmgr/poolmgr/examples/python"
	"github.com/poolmgr/poolmgr/kube"
	"github.com/poolmgr/poolmgr/local"
)

func newBackend(opts options, log *slog.Logger) (backend.Backend, []poolmgr.Environment, error) {
	switch opts.backend {
	case "local":
		if opts.shellTemplate+opts.pythonTemplate+opts.nodeTemplate != "" {
			return nil, nil, errors.New("a pod template needs -backend=kube")
		}
		return localBackend(log)
	case "kube":
		return kubeBackend(opts)
	}
	return nil, nil, fmt.Errorf("-backend is %q; use local or kube", opts.backend)
}

func localBackend(log *slog.Logger) (backend.Backend, []poolmgr.Environment, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, nil, err
	}
	environments := []poolmgr.Environment{
		{Name: "shell", Eager: true, Template: local.Template{Command: []string{self, shellRuntimeArg}}},
	}
	// python3 may be a version manager's wrapper, which would not work in a pod's bare environment.
	if path, err := exec.Command("python3", "-c", "import sys; print(sys.executable)").Output(); err == nil {
		const start = `import os; __file__ = "runtime.py"; exec(compile(os.environ.pop("RUNTIME"), __file__, "exec"))`
		environments = append(environments, poolmgr.Environment{Name: "python", Eager: true, Template: local.Template{
			Command: []string{strings.TrimSpace(string(path)), "-c", start},
			Env:     []string{"RUNTIME=" + python.Runtime},
		}})
	}
	// So may node. One that cannot require an ES module is too old.
	if path, err := exec.Command("node", "-p", "process.features.require_module ? process.execPath : process.exit(1)").Output(); err == nil {
		environments = append(environments, poolmgr.Environment{Name: "node", Eager: true, Template: local.Template{
			Command: node.Command(strings.TrimSpace(string(path))),
		}})
	}
	pods, err := local.New(local.Config{Logger: log})
	return pods, environments, err
}

func kubeBackend(opts options) (backend.Backend, []poolmgr.Environment, error) {
	var environments []poolmgr.Environment
	for _, env := range []struct {
		name, file, image string
		command           []string
	}{
		{"shell", opts.shellTemplate, opts.shellImage, []string{"/router", shellRuntimeArg}},
		{"python", opts.pythonTemplate, opts.pythonImage, nil},
		{"node", opts.nodeTemplate, opts.nodeImage, nil},
	} {
		if env.file == "" && env.image == "" {
			continue
		}
		template, err := podTemplate(env.file, env.image, env.command)
		if err != nil {
			return nil, nil, fmt.Errorf("-%s-template: %w", env.name, err)
		}
		template = kube.WithLoader(template, opts.loaderImage)
		environments = append(environments, poolmgr.Environment{Name: env.name, Eager: true, Template: template})
	}
	pods, err := kube.New(kube.Config{Namespace: opts.namespace, Services: opts.services})
	return pods, environments, err
}
