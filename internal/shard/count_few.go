//go:build fewshards

package shard

// Count is small under this tag, which is only for long runs of the protocol's simulation.
const Count = 4
