//go:build linux || darwin

package main

import (
	"encoding/json"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
)

// TestMain lets the test binary stand in for the router's, and so for its shell runtime too.
func TestMain(m *testing.M) {
	if os.Getenv("BE_THE_ROUTER") != "" || len(os.Args) == 2 && os.Args[1] == shellRuntimeArg {
		main()
		return
	}
	os.Exit(m.Run())
}

type process struct {
	*testing.T
	cmd        *exec.Cmd
	outputFile string
	url, admin string
}

// command returns the router as run from the repository's root, with its pods' state in tmp.
func command(tmp string, args ...string) *exec.Cmd {
	self, _ := os.Executable()
	cmd := exec.Command(self, append([]string{"-addr", "127.0.0.1:0"}, args...)...)
	cmd.Dir = "../.."
	cmd.Env = append(os.Environ(), "BE_THE_ROUTER=1", "TMPDIR="+tmp, "GORACE=atexit_sleep_ms=0")
	return cmd
}

func start(t *testing.T, cmd *exec.Cmd) *process {
	p := &process{T: t, cmd: cmd, outputFile: filepath.Join(t.TempDir(), "output")}
	output, err := os.Create(p.outputFile)
	if err != nil {
		t.Fatal(err)
	}
	defer output.Close()
	cmd.Stdout, cmd.Stderr = output, output
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if cmd.ProcessState == nil {
			p.stop(os.Interrupt)
		}
		if t.Failed() {
			t.Log(p.output())
		}
	})
	p.url, p.admin = p.await(`functions in .* at (http://\S+)\n`), p.await(`curl (http://\S+)/stats\n`)
	return p
}

func (p *process) output() string {
	text, _ := os.ReadFile(p.outputFile)
	return string(text)
}

func (p *process) eventually(what string, done func() bool) {
	p.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			p.Fatal("gave up waiting for " + what)
		}
	}
}

// await waits for the output to match, and returns the pattern's last group.
func (p *process) await(pattern string) string {
	p.Helper()
	var match []string
	p.eventually(pattern, func() bool {
		match = regexp.MustCompile(pattern).FindStringSubmatch(p.output())
		return match != nil
	})
	return match[len(match)-1]
}

func (p *process) stop(signal os.Signal) {
	p.Helper()
	_ = p.cmd.Process.Signal(signal)
	defer time.AfterFunc(30*time.Second, func() { _ = p.cmd.Process.Kill() }).Stop()
	if err := p.cmd.Wait(); err != nil {
		p.Errorf("after %v: %v", signal, err)
	}
}

// fetch returns a response's status and body, or its error.
func fetch(method, url, body string) string {
	req, _ := http.NewRequest(method, url, strings.NewReader(body))
	res, err := http.DefaultClient.Do(req)
	if err != nil {
		return err.Error()
	}
	defer res.Body.Close()
	text, _ := io.ReadAll(res.Body)
	return strconv.Itoa(res.StatusCode) + " " + strings.TrimSpace(string(text))
}

func (p *process) expect(path, want string) {
	p.Helper()
	if got := fetch("GET", p.url+path, ""); got != want {
		p.Errorf("GET %s = %q; want %q", path, got, want)
	}
}

func write(t *testing.T, path, text string) {
	t.Helper()
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
}

func TestWithOnlyAShellItServesHelloFromAWarmProcess(t *testing.T) {
	t.Parallel()
	cmd := command(t.TempDir())
	cmd.Env = append(cmd.Env, "PATH="+t.TempDir())
	p := start(t, cmd)
	var stats poolmgr.Stats
	p.eventually("a warm pod", func() bool {
		err := json.Unmarshal([]byte(strings.TrimPrefix(fetch("GET", p.admin+"/stats", ""), "200 ")), &stats)
		return err == nil && stats.Environments[0].Pods.Warm > 0
	})
	p.await("curl " + p.url + "/hello\n")
	p.await(`not served.*greet.py`)
	p.await(`not served.*count.mjs`)
	p.expect("/hello", "200 Hello from a warm shell! You sent GET /")
	p.expect("/hello/a/b", "200 Hello from a warm shell! You sent GET /a/b")
	p.await(`cold start function=hello .* took=\d\S+s waited=0s`)
	for _, path := range []string{"/", "/greet", "/hello.sh", "/metrics", "/hello/v2/specialize", "/..%2Ffunctions%2Fhello", "/%00"} {
		p.expect(path, "404 Not Found")
	}
	if got := fetch("GET", p.admin+"/healthz", ""); got != "200 ok" {
		t.Errorf("health: %s", got)
	}
	if got := fetch("GET", p.admin+"/metrics", ""); !strings.Contains(got, `poolmgr_cold_start_seconds_count{environment="shell"} 1`) ||
		!strings.Contains(got, `poolmgr_requests_total{environment="",outcome="not-found"} 7`) {
		t.Errorf("metrics: %s", got)
	}
}

func TestItServesPythonWhereThereIsOne(t *testing.T) {
	t.Parallel()
	if exec.Command("python3", "-V").Run() != nil {
		t.Skip("there is no python3")
	}
	start(t, command(t.TempDir())).expect("/greet?name=Ada", "200 Hello, Ada, from Python!")
}

func TestItServesNodeWhereThereIsOne(t *testing.T) {
	t.Parallel()
	if exec.Command("node", "-e", "process.exit(process.features.require_module ? 0 : 1)").Run() != nil {
		t.Skip("there is no recent node")
	}
	start(t, command(t.TempDir())).expect("/count?to=2", "200 1 from Node\n2 from Node")
}

func TestItServesWhatTheFolderHoldsNow(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	p := start(t, command(t.TempDir(), "-functions", dir))
	for _, step := range [][2]string{
		{"echo one", "200 one"}, {"echo two", "200 two"}, {"if", "502 Bad Gateway"}, {"exit 1", "500 the function failed"}, {"", "502 Bad Gateway"},
	} {
		write(t, dir+"/f.sh", step[0])
		p.expect("/f", step[1])
	}
	p.await(`(?i)syntax error`)
	p.await(`the file of f is empty`)
	_ = os.Remove(dir + "/f.sh")
	p.expect("/f", "404 Not Found")

	write(t, dir+"/echo.sh", `printf '%s %s %s ' "$REQUEST_METHOD" "$PATH_INFO" "$QUERY_STRING"; cat`)
	if got := fetch("PUT", p.url+"/echo/$(id)%20x?a=b", "body"); got != "200 PUT /$(id) x a=b body" {
		t.Error(got)
	}

	// The kubelet updates a ConfigMap by turning one link to a new folder.
	_ = os.Symlink("..data/linked.sh", dir+"/linked.sh")
	for _, version := range []string{"v1", "v2"} {
		write(t, dir+"/.."+version+"/linked.sh", "echo "+version)
		_ = os.Chtimes(dir+"/.."+version+"/linked.sh", time.Time{}, time.Unix(1e9, 0))
		_ = os.Symlink(".."+version, dir+"/..new")
		_ = os.Rename(dir+"/..new", dir+"/..data")
		p.expect("/linked", "200 "+version)
	}
}

func TestASignalLetsRequestsFinishAndLeavesNoProcess(t *testing.T) {
	t.Parallel()
	for _, signal := range []os.Signal{os.Interrupt, syscall.SIGTERM} {
		dir := t.TempDir()
		write(t, dir+"/wait.sh", `echo "started in $PPID." >&2; until [ -e "$PATH_INFO" ]; do sleep 0.01; done; echo finished`)
		p := start(t, command(t.TempDir(), "-functions", dir))
		answer := make(chan string)
		go func() { answer <- fetch("GET", p.url+"/wait"+dir+"/go", "") }()
		pod, _ := strconv.Atoi(p.await(`started in (\d+)\.`))

		_ = p.cmd.Process.Signal(signal)
		p.eventually("the health check to fail", func() bool { return fetch("GET", p.admin+"/healthz", "") == "503 shutting down" })
		write(t, dir+"/go", "")
		if got := <-answer; got != "200 finished" {
			t.Errorf("the request in flight got %q", got)
		}
		p.stop(syscall.Signal(0))
		p.eventually("the pod to end", func() bool { return syscall.Kill(pod, 0) != nil })
	}
}

func TestBadFlagsAreNamed(t *testing.T) {
	t.Parallel()
	for want, args := range map[string][]string{
		"-backend":            {"-backend", "cloud"},
		"-functions":          {"-functions", "no-such-folder"},
		"-admin-addr":         {"-admin-addr", "no-port"},
		"Scope":               {"-scope", "Not A Scope"},
		"unexpected argument": {"stray"},
		"-node-template":      {"-backend", "kube", "-node-template", "no-such-file"},
		"needs -backend=kube": {"-python-template", "examples/router/template.yaml"},
	} {
		if output, err := command(t.TempDir(), args...).CombinedOutput(); err == nil || !strings.Contains(string(output), want) {
			t.Errorf("%q: %v, %s; want a failure that names %s", args, err, output, want)
		}
	}
}
