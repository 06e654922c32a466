// Package poolmgr keeps pools of warm generic pods, specializes one for a function on its first
// request, reaps idle ones, and cleans up after earlier instances of itself. It runs inside the
// host's process: there is no daemon, custom resource or database.
//
// A host makes one [Manager] with [New], from a backend that runs pods (packages kube, local and
// fake) and a [Specializer] that loads code into them (package loader). For each request it calls
// Acquire, sends the request to the lease's address, and releases the lease. Package proxy does
// that for HTTP.
//
// # Words
//
// An environment is a named kind of generic runtime, such as a Python image. Its pool is its
// warm pods: started, generic and never used. To specialize a pod is to load a function into
// it, which happens once in its life. A cold start is a specialization that a caller waits for.
// A lease is one request's hold on a specialized pod. An instance is one running Manager, and a
// scope is one installation: the instances that clean up after each other. A tenant is whose
// function it is: tenants take turns, and each can have a quota.
//
// # Guarantees
//
//  1. A pod is specialized at most once, and serves only that function version.
//  2. No address is handed out for a pod known to be dead, restarted or being deleted.
//  3. No pod is deleted under a held lease until MaxFunctionTimeout after it was told to drain.
//  4. Limits hold at every moment. Pods that are starting or specializing count.
//  5. Whatever fails or is cancelled, every pod ends up in use or deleted. Once Close has
//     finished, no goroutine is left.
//  6. An instance never touches a live peer's pods, another scope's, or what it did not label.
//  7. Every call returns when its context ends, with an error that wraps the context's. One
//     caller giving up fails no other. Queues and caches are bounded.
//  8. Broken or hung functions and environments do not hold up the others.
//  9. Specialized pods keep serving while the backend's API is down.
//  10. Misuse gets an error or does nothing. A panic in a Specializer becomes an error.
//
// One case is beyond 1, 3 and 4: an instance that is cut off from the backend for longer than
// HeartbeatTimeout while a peer is not. It goes on using pods that the peer may adopt or delete.
//
// # Replicas
//
// By default each instance has its own pods, so limits, floors and Evict apply to one instance.
// With [Config.Peers] the instances of a scope are replicas, and those hold for them all. Each
// function then has a home: the replica that owns its pods. The others borrow, and a loan is one
// replica's right to use a pod. Functions fall into shards, which move between replicas whole.
// Guarantee 4 then has two exceptions: a cap may be passed when a shard moves, so that no state is
// lost, and the requests of a replica that has crashed or fallen silent count against no limit.
//
// # Compatibility
//
// Structs in this module may gain fields whose zero value changes nothing, so build them with
// field names.
package poolmgr
