//go:build !fewshards

package shard

// Count is the number of shards. It is part of the stored format.
const Count = 64
