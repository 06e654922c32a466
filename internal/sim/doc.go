// Package sim is a seeded simulation of several Managers on one fake cluster, in virtual time.
// It is all tests, and uses only the public API.
//
// A seed picks the configuration, the workload and the faults. The simulation stands between each
// Manager and the world, keeps its own account of what happened to every pod, and checks the
// guarantees against that account as it goes. Then it ends the faults, and checks that every
// function is served and that nothing is left. Beside the guarantees it checks bounds on what a
// lasting fault may cost, and fairness between callers and at a cap, and tenants' quotas and turns.
//
//	go test ./internal/sim -seeds 10000 -timeout 30m
//	go test ./internal/sim -seed 1234 -seeds 1 -count 100
//
// A seed does not fix the order in which goroutines run, so a failure may take many runs to repeat.
package sim
