package bench

import (
	"archive/tar"
	"archive/zip"
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"encoding/pem"
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/loader"
)

// A fileTree calls add for each file. A folder's name ends in a slash.
type fileTree func(add func(name string, content []byte))

// npmTree is 10,000 files in 400 modules. Their sizes are log-normal, and their text packs about as
// source code does.
func npmTree(add func(string, []byte)) {
	random := rand.New(rand.NewPCG(1, 2))
	words := make([]string, 2000)
	for i := range words {
		for range 2 + random.IntN(9) {
			words[i] += string(rune('a' + random.IntN(26)))
		}
		words[i] += []string{" ", ".", "(", ");\n    ", " = ", ", "}[i%6]
	}
	common := rand.NewZipf(random, 1.5, 2, uint64(len(words)-1))
	add("node_modules/", nil)
	for i := range 400 {
		for k, folder := range []string{"", "dist/", "dist/esm/", "lib/"} {
			folder = fmt.Sprintf("node_modules/module-number-%d/%s", i, folder)
			add(folder, nil)
			for j := range []int{1, 2, 2, 4, 4, 5, 8, 24}[(i+3*k)%8] {
				var text []byte
				for size := int(700 * math.Exp(1.4*random.NormFloat64())); len(text) < size; {
					text = append(text, words[common.Uint64()]...)
				}
				add(fmt.Sprintf("%ssource-file-%d.js", folder, j), text)
			}
		}
	}
}

// largestTree is at both default limits: 512 MiB in 100,000 files and folders, with paths of 100 bytes.
func largestTree(add func(string, []byte)) {
	content := make([]byte, (512<<20)/99_000)
	for i := range 1000 {
		add(fmt.Sprintf("%049d/", i), nil)
		for j := range 99 {
			add(fmt.Sprintf("%049d/%050d", i, j), content)
		}
	}
}

func zipOf(b *testing.B, files fileTree) []byte {
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	files(func(name string, content []byte) {
		// With the time, the extra fields are as long as those of zip(1).
		owner := []byte("ux\x0b\x00\x01\x04\x00\x00\x00\x00\x04\x00\x00\x00\x00")
		f, err := w.CreateHeader(&zip.FileHeader{Name: name, Method: zip.Deflate, Modified: time.Now(), Extra: owner})
		check(b, err)
		_, err = f.Write(content)
		check(b, err)
	})
	check(b, w.Close())
	return archive.Bytes()
}

func tarGzipOf(b *testing.B, files fileTree) []byte {
	var archive bytes.Buffer
	packer := gzip.NewWriter(&archive)
	w := tar.NewWriter(packer)
	files(func(name string, content []byte) {
		check(b, w.WriteHeader(&tar.Header{Name: name, Size: int64(len(content)), Mode: 0o755, ModTime: time.Now()}))
		_, err := w.Write(content)
		check(b, err)
	})
	check(b, cmp.Or(w.Close(), packer.Close()))
	return archive.Bytes()
}

func mustRun(b *testing.B, cmd *exec.Cmd) {
	if out, err := cmd.CombinedOutput(); err != nil {
		b.Fatalf("%v: %v: %s", cmd, err, out)
	}
}

// sidecars starts a new sidecar for each load, built as for its image, beside a runtime that accepts
// anything. Nothing is deleted until the benchmark ends, since ext4 is slow to make files where
// others have just been.
type sidecars struct {
	b                *testing.B
	program, runtime string
	env              []string
}

func newSidecars(b *testing.B) *sidecars {
	runtime := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	b.Cleanup(runtime.Close)
	s := &sidecars{b, filepath.Join(b.TempDir(), "poolmgr-loader"), runtime.Listener.Addr().String(), []string{"POOLMGR_TOKEN=token"}}
	build := exec.Command("go", "build", "-tags=nethttpomithttp2", "-ldflags=-s -w", "-o", s.program, "github.com/poolmgr/poolmgr/cmd/poolmgr-loader")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	mustRun(b, build)
	return s
}

// load returns how long the load took, and the most memory that the sidecar had resident, in MB.
func (s *sidecars) load(code loader.Code) (took time.Duration, peak float64) {
	b := s.b
	cmd := exec.Command(s.program, "-listen=127.0.0.1:0", "-runtime="+s.runtime, "-code=code", "-secrets=secrets", "-configs=configs")
	cmd.Dir, cmd.Env = b.TempDir(), s.env
	log, err := cmd.StderrPipe()
	check(b, err)
	check(b, cmd.Start())
	defer func() { _, _ = cmd.Process.Kill(), cmd.Wait() }()
	line, err := bufio.NewReader(log).ReadString('\n')
	check(b, err)
	_, address, _ := strings.Cut(strings.TrimSpace(line), "address=")
	load, err := loader.New(loader.Config{Source: func(context.Context, poolmgr.Function) (loader.Code, error) { return code, nil }})
	check(b, err)

	syscall.Sync()
	took = timed(func() {
		check(b, load.Specialize(b.Context(), backend.Pod{LoaderAddress: address, Token: "token"}, poolmgr.Function{}))
	})
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", cmd.Process.Pid))
	check(b, err)
	_, kibibytes, _ := strings.Cut(string(status), "VmHWM:")
	_, err = fmt.Sscan(kibibytes, &peak)
	check(b, err)
	return took, peak * 1024 / 1e6
}

func (s *sidecars) timer(code loader.Code) func() float64 {
	return func() float64 {
		took, _ := s.load(code)
		return float64(took)
	}
}

// toolTimer times a command that unpacks an archive, whose path is its last argument.
func toolTimer(b *testing.B, archive []byte, tool string, flags string) func() float64 {
	file := filepath.Join(b.TempDir(), "archive")
	check(b, os.WriteFile(file, archive, 0o600))
	return func() float64 {
		cmd := exec.Command(tool, flags, file)
		cmd.Dir = b.TempDir()
		syscall.Sync()
		return float64(timed(func() { mustRun(b, cmd) }))
	}
}

func summed(code []byte) loader.Code {
	return loader.Code{Bytes: code, SHA256: fmt.Sprintf("%x", sha256.Sum256(code))}
}

func storeOf(code []byte) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(code))
	}
}

// BenchmarkPackages sets the whole load, with its transfer and checksum, against tools that only unpack.
func BenchmarkPackages(b *testing.B) {
	s, zipped, tarred := newSidecars(b), zipOf(b, npmTree), tarGzipOf(b, npmTree)
	store := httptest.NewServer(storeOf(zipped))
	defer store.Close()
	each := alternate(9,
		s.timer(summed(zipped)), toolTimer(b, zipped, "unzip", "-q"),
		s.timer(summed(tarred)), toolTimer(b, tarred, "tar", "xzf"),
		s.timer(loader.Code{URL: store.URL, SHA256: summed(zipped).SHA256}))
	work := fmt.Sprintf("Loading a zip of 10,000 files and %.1f MB, against `unzip -q`", float64(len(zipped))/1e6)
	atMost(work, time.Duration(each[0]), time.Duration(each[1]), 0.8)
	atMost("The same as a tar.gz, against `tar xzf`", time.Duration(each[2]), time.Duration(each[3]), 1.1)
	atMost("That zip by URL, against by `Bytes`", time.Duration(each[4]), time.Duration(each[0]), 1.1)
}

func BenchmarkSidecarMemory(b *testing.B) {
	small := zipOf(b, func(add func(string, []byte)) { add("main.py", make([]byte, 1000)) })
	store := httptest.NewUnstartedServer(storeOf(small))
	store.EnableHTTP2, store.TLS = true, &tls.Config{NextProtos: []string{"h2", "http/1.1"}} // As real stores offer.
	store.StartTLS()
	defer store.Close()
	// The store's certificate joins the system's, since reading those is part of the cost.
	roots, err := os.ReadFile("/etc/ssl/certs/ca-certificates.crt")
	check(b, err)
	file := filepath.Join(b.TempDir(), "roots")
	check(b, os.WriteFile(file, append(roots, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: store.Certificate().Raw})...), 0o600))
	s := newSidecars(b)
	s.env = append(s.env, "SSL_CERT_FILE="+file, "SSL_CERT_DIR="+b.TempDir())

	measure := func(work string, code loader.Code, limit float64) {
		_, peak := s.load(code)
		within(work, peak, limit, " MB")
	}
	measure("The sidecar's peak memory for a small zip", summed(small), 10)
	measure("The same by HTTPS", loader.Code{URL: store.URL}, 10)
	measure("For a single file of 100 MiB", summed(make([]byte, 100<<20)), 10)
	measure("For a zip of 512 MiB in 100,000 files with paths of 100 bytes", summed(zipOf(b, largestTree)), 64)
	measure("For the same as a tar.gz", summed(tarGzipOf(b, largestTree)), 64)
}
