package doctest

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"
)

const module = "github.com/poolmgr/poolmgr"

// layers says what each package may import besides the standard library, tests apart. A passive
// one is told the time and given its randomness, and has no goroutine or lock.
var layers = map[string]struct {
	passive      bool
	own, modules string // this module's packages, and other modules
}{
	".":                     {own: "backend internal/agenda internal/backoff internal/claim internal/crash internal/format internal/health internal/identity internal/keepalive internal/link internal/loan internal/outbox internal/plan internal/podlife internal/quota internal/ranked internal/replica internal/scope internal/shard internal/shrink internal/silence internal/slots internal/throttle internal/writer", modules: "github.com/hashicorp/golang-lru/v2 golang.org/x/sync"},
	"backend":               {},
	"backend/backendtest":   {own: "backend"},
	"cmd/poolmgr-loader":    {own: "internal/install internal/sidecar"},
	"cmd/poolmgr-replay":    {own: ". backend fake internal/trace"},
	"examples/hello":        {own: ". examples/python loader local proxy"},
	"examples/minimal":      {own: ". backend fake"},
	"examples/node":         {},
	"examples/python":       {},
	"examples/router":       {own: ". backend examples/node examples/python kube loader local metrics peers proxy", modules: "github.com/prometheus/client_golang k8s.io/api k8s.io/apimachinery"},
	"examples/sandbox":      {own: ". backend examples/python kube loader local peers proxy", modules: "k8s.io/api k8s.io/apimachinery"},
	"fake":                  {own: "backend internal/crash internal/shrink internal/tail"},
	"internal/agenda":       {passive: true, own: "internal/ranked"},
	"internal/backoff":      {passive: true},
	"internal/claim":        {passive: true, own: "internal/plan internal/quota internal/ranked internal/shrink internal/slots"},
	"internal/crash":        {},
	"internal/e2e":          {own: ".", modules: "k8s.io/api k8s.io/apimachinery k8s.io/client-go"},
	"internal/e2e/host":     {own: ". kube loader peers proxy", modules: "k8s.io/api"},
	"internal/e2e/tiny":     {},
	"internal/format":       {passive: true},
	"internal/health":       {passive: true, own: "backend internal/backoff"},
	"internal/identity":     {passive: true, own: "backend internal/format internal/shrink"},
	"internal/install":      {own: "internal/specialize internal/unpack"},
	"internal/keepalive":    {passive: true},
	"internal/link":         {own: "backend internal/backoff internal/loan internal/replica"},
	"internal/loan":         {passive: true, own: "backend internal/format internal/identity internal/shard"},
	"internal/outbox":       {},
	"internal/peerstest":    {own: "backend"},
	"internal/plan":         {passive: true, own: "internal/quota"},
	"internal/podlife":      {passive: true, own: "backend"},
	"internal/quota":        {passive: true, own: "internal/ranked"},
	"internal/ranked":       {passive: true},
	"internal/replica":      {passive: true, own: "backend internal/format internal/identity internal/loan internal/shard"},
	"internal/runtimetest":  {},
	"internal/scope":        {passive: true, own: "backend internal/backoff internal/format internal/identity internal/ranked internal/shrink"},
	"internal/seeded":       {},
	"internal/shard":        {passive: true, own: "backend internal/identity"},
	"internal/shrink":       {passive: true},
	"internal/sidecar":      {own: "internal/install internal/specialize"},
	"internal/silence":      {passive: true, own: "backend internal/ranked internal/shrink"},
	"internal/sim":          {},
	"internal/sim/replicas": {},
	"internal/slots":        {passive: true, own: "internal/ranked"},
	"internal/soak":         {own: ". internal/format kube loader peers proxy", modules: "k8s.io/api k8s.io/apimachinery k8s.io/client-go"},
	"internal/specialize":   {},
	"internal/tail":         {passive: true},
	"internal/throttle":     {modules: "github.com/hashicorp/golang-lru/v2"},
	"internal/trace":        {},
	"internal/unpack":       {},
	"internal/writer":       {own: "backend internal/backoff"},
	"kube":                  {own: "backend", modules: "golang.org/x/sync k8s.io/api k8s.io/apimachinery k8s.io/client-go k8s.io/klog/v2"},
	"loader":                {own: ". backend internal/identity internal/install internal/sidecar internal/specialize"},
	"local":                 {own: "backend internal/tail internal/throttle", modules: "golang.org/x/sys"},
	"metrics":               {own: ". proxy", modules: "github.com/prometheus/client_golang"},
	"peers":                 {own: "backend"},
	"proxy":                 {own: ". internal/throttle"},
	"tracing":               {own: ". backend proxy", modules: "go.opentelemetry.io/otel"},
}

// sources parses this module's files by name, for every platform, tests apart.
func sources(t *testing.T) map[string]*ast.File {
	files := map[string]*ast.File{}
	err := fs.WalkDir(repository, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || name == "." {
			return err
		}
		if entry.IsDir() {
			if _, err := fs.Stat(repository, name+"/go.mod"); err == nil || entry.Name() == "testdata" || strings.ContainsAny(entry.Name()[:1], "._") {
				return fs.SkipDir
			}
		} else if strings.HasSuffix(name, ".go") && !strings.HasSuffix(name, "_test.go") {
			text, err := fs.ReadFile(repository, name)
			if err == nil {
				files[name], err = parser.ParseFile(token.NewFileSet(), name, text, parser.SkipObjectResolution)
			}
			return err
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return files
}

func within(imported, root string) bool { return strings.HasPrefix(imported+"/", root+"/") }

func TestEachPackageImportsOnlyWhatTheTableAllows(t *testing.T) {
	found := map[string]bool{}
	for name, file := range sources(t) {
		layer, listed := layers[path.Dir(name)]
		if found[path.Dir(name)] = true; !listed {
			t.Errorf("%s: add its package to the table of layers", name)
			continue
		}
		for _, spec := range file.Imports {
			imported, _ := strconv.Unquote(spec.Path.Value)
			host, _, _ := strings.Cut(imported, "/")
			var allowed bool
			switch {
			case within(imported, module):
				own := path.Clean("." + strings.TrimPrefix(imported, module))
				allowed = slices.Contains(strings.Fields(layer.own), own) && (!layer.passive || layers[own].passive || own == "backend")
			case strings.Contains(host, "."):
				allowed = slices.ContainsFunc(strings.Fields(layer.modules), func(m string) bool { return within(imported, m) })
			default:
				allowed = !layer.passive || !slices.ContainsFunc([]string{"sync", "context", "crypto/rand", "os", "net"}, func(p string) bool { return within(imported, p) })
			}
			if !allowed {
				t.Errorf("%s may not import %s", name, imported)
			}
		}
	}
	for dir := range layers {
		if !found[dir] {
			t.Errorf("the table of layers names %s, which is no package", dir)
		}
	}
}

func TestPassivePartsHaveNoGoroutineClockOrRandomnessOfTheirOwn(t *testing.T) {
	for name, file := range sources(t) {
		if !layers[path.Dir(name)].passive {
			continue
		}
		imports := map[string]string{} // by the name that the file uses
		for _, spec := range file.Imports {
			imported, _ := strconv.Unquote(spec.Path.Value)
			imported = strings.TrimSuffix(imported, "/v2")
			if spec.Name == nil {
				imports[path.Base(imported)] = imported
			} else if imports[spec.Name.Name] = imported; spec.Name.Name == "." {
				t.Errorf("%s: a dot import hides what is used", name)
			}
		}
		for node := range ast.Preorder(file) {
			switch node := node.(type) {
			case *ast.GoStmt:
				t.Errorf("%s starts a goroutine", name)
			case *ast.SelectorExpr:
				pkg, ok := node.X.(*ast.Ident)
				if used := node.Sel.Name; ok && (imports[pkg.Name] == "math/rand" && used != "Rand" ||
					imports[pkg.Name] == "time" && slices.Contains(strings.Fields("Now Since Until After AfterFunc Sleep Tick NewTimer NewTicker"), used)) {
					t.Errorf("%s uses %s.%s: have the caller pass it in", name, pkg.Name, used)
				}
			}
		}
	}
}
