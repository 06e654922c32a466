package poolmgr_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

// The methods of these errors panic on a nil pointer, as do Error and Unwrap of fs.PathError.
type (
	textError     struct{ text string }
	matchingError struct{ matches error }
)

func (e *textError) Error() string            { return e.text }
func (e *matchingError) Error() string        { return "matching" }
func (e *matchingError) Is(target error) bool { return target == e.matches }

func TestATypedNilErrorFromASpecializerIsAnErrorForTheCaller(t *testing.T) {
	for method, typedNil := range map[string]error{
		"Error":  (*textError)(nil),
		"Unwrap": (*fs.PathError)(nil),
		"Is":     (*matchingError)(nil),
	} {
		for form, result := range map[string]error{
			"bare":    typedNil,
			"wrapped": fmt.Errorf("loading: %w", typedNil),
			"joined":  errors.Join(errInjected, typedNil),
		} {
			inSubworld(t, form+", whose "+method+" would panic", func(w *world) {
				w.breakLoads(func(context.Context) error { return result })
				m := w.start(poolmgr.Config{})
				// A host prints what it is given, and tests it for other errors than the one that it is.
				inspect := func(err error) {
					if err == nil || err.Error() == "" || errors.Is(err, context.Canceled) {
						w.Fatalf("got error %v, want a failure to load", err)
					}
				}
				for range 2 { // the second call meets the back-off
					_, err := m.try(w.Context(), fn("bad"))
					wantError(w, err, poolmgr.ErrLoadFailed)
					inspect(err)
				}
				inspect(eventsOf[poolmgr.Specialization](m)[0].Err)
				differ(w, "LastError and no error", m.Stats().Functions[0].LastError, "")
				w.wantPods("bad", 0)
				m.call(fn("f"))
			})
		}
	}
}

// A blankBackend has an empty fingerprint for the template "blank".
type blankBackend struct{ backend.Backend }

func (b blankBackend) Fingerprint(template any) (string, error) {
	if template == "blank" {
		return "", nil
	}
	return b.Backend.Fingerprint(template)
}

func blankConfig(cluster *fake.Backend, template string) poolmgr.Config {
	return poolmgr.Config{
		Backend:      blankBackend{cluster},
		Specializer:  poolmgr.SpecializerFunc(func(context.Context, backend.Pod, poolmgr.Function) error { return nil }),
		Environments: []poolmgr.Environment{{Name: "env", Template: template, Eager: true}},
	}
}

func TestAnEmptyFingerprintIsAnErrorFromNew(t *testing.T) {
	inWorld(t, func(w *world) {
		if m, err := poolmgr.New(w.Context(), blankConfig(w.cluster, "blank")); err == nil {
			w.Error("New returned no error")
			must(w, m.Close(w.Context()))
		}
	})
}

func TestAnEmptyFingerprintIsAnErrorFromSetEnvironmentAndChangesNothing(t *testing.T) {
	for name, environment := range map[string]string{"a new environment": "other", "a new template": "env"} {
		inSubworld(t, name, func(w *world) {
			m, err := poolmgr.New(w.Context(), blankConfig(w.cluster, "sound"))
			must(w, err)
			defer func() { must(w, m.Close(w.Context())) }()
			before := w.pods("")
			if m.SetEnvironment(poolmgr.Environment{Name: environment, Template: "blank", Eager: true}) == nil {
				w.Fatal("SetEnvironment returned no error")
			}
			pass(time.Minute)
			equal(w, "warm pods", w.pods(""), before)
			equal(w, "environments", len(m.Stats().Environments), 1)
			lease, err := m.Acquire(w.Context(), fn("f"))
			must(w, err)
			lease.Release()
		})
	}
}
