package kube

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
)

// This file stands in for client-go's informer. That hides a break behind a back-off of up to 30 s,
// where the Manager must hear of it, and holds a whole listing in memory.

// listTries is how often a listing is begun before its expiry is the caller's problem.
const listTries = 3

// list passes each object of one snapshot to each, holding one page at a time, and returns the
// snapshot's resource version. If the snapshot expires, it calls again and starts on a newer one.
func list[O metav1.Object](ctx context.Context, r resource, labels, fields string, each func(O), again func()) (string, error) {
	for position, tries := "", 1; ; {
		page, err := r.page(ctx, labels, fields, position)
		if position != "" && tries < listTries && (apierrors.IsResourceExpired(err) || apierrors.IsGone(err)) {
			// The error offers a token to go on with, but that would join two snapshots.
			position, tries = "", tries+1
			again()
			continue
		}
		if err != nil {
			return "", err
		}
		head, err := meta.ListAccessor(page)
		if err != nil {
			return "", err
		}
		// Each object is a copy, so that one that is kept does not keep its page.
		err = meta.EachListItemWithAlloc(page, func(item runtime.Object) error {
			object, ok := item.(O)
			if !ok {
				return fmt.Errorf("the answer holds a %T", item)
			}
			each(object)
			return nil
		})
		if position = head.GetContinue(); position == "" || err != nil {
			return head.GetResourceVersion(), err
		}
	}
}

// A follower reports all that matches its selector, calls synced, and reports each change.
type follower[O metav1.Object] struct {
	resource
	selector string
	// saw returns whether the object is one of ours. Once that is deleted, or is ours no more, gone is called.
	saw    func(O) bool
	gone   func(name string)
	synced func()

	ours    map[string]int // the listing in or after which each was last seen
	listing int
	version string // where the next stream starts
}

// run returns the first error. A stream that the server ends in good order, as it does after half
// an hour or so, is opened again with no new listing.
func (f follower[O]) run(ctx context.Context) (err error) {
	f.ours = map[string]int{}
	if f.version, err = list(ctx, f.resource, f.selector, "", f.see, func() { f.listing++ }); err != nil {
		return err
	}
	for name, listing := range f.ours {
		if listing < f.listing {
			f.forget(name)
		}
	}
	// Waiting for the first stream lets a missing permission fail the Manager's start.
	for opened := f.synced; err == nil; opened = func() {} {
		err = f.stream(ctx, opened)
	}
	return err
}

func (f *follower[O]) see(object O) {
	if f.saw(object) {
		f.ours[object.GetName()] = f.listing
	} else {
		f.forget(object.GetName())
	}
}

func (f *follower[O]) forget(name string) {
	if _, ok := f.ours[name]; ok {
		delete(f.ours, name)
		f.gone(name)
	}
}

// stream makes one watch request, and returns nil if another may follow it.
func (f *follower[O]) stream(ctx context.Context, opened func()) error {
	// An open stream is stopped and not cancelled, because only that waits for its connection to fall idle.
	opening, cancel := context.WithCancel(context.WithoutCancel(quiet(ctx)))
	defer cancel()
	detach := context.AfterFunc(ctx, cancel)
	began, from := time.Now(), f.version
	events, err := f.request(http.MethodGet).Param("labelSelector", f.selector).Param("resourceVersion", from).
		Param("watch", "true").Param("allowWatchBookmarks", "true").MaxRetries(0).Watch(opening)
	if detach(); err != nil {
		return err
	}
	defer func() {
		events.Stop()
		for range events.ResultChan() { // which waits for its goroutine
		}
	}()
	// When it cannot connect in time, client-go returns no error and a stream that has ended.
	if _, open := events.(*watch.StreamWatcher); !open {
		return errors.New("the API server does not answer")
	}
	opened()
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case event, open := <-events.ResultChan():
			switch object, ok := event.Object.(O); {
			case !open && f.version == from && time.Since(began) < time.Second:
				return errors.New("the connection ended as soon as it was opened")
			case !open:
				return nil
			case event.Type == watch.Error:
				return apierrors.FromObject(event.Object)
			case !ok:
				return fmt.Errorf("the stream holds a %T", event.Object)
			default:
				if f.version = object.GetResourceVersion(); event.Type == watch.Deleted {
					f.forget(object.GetName())
				} else if event.Type != watch.Bookmark {
					f.see(object)
				}
			}
		}
	}
	return ctx.Err()
}
