package fake

import (
	"net/netip"

	"github.com/poolmgr/poolmgr/backend"
)

// SetAddresses has f make the host:port of each pod that needs a new one; n counts from 1. The
// cluster is locked while f runs, so f must not use the Backend. Nil restores the default: port
// 8888 in 240.0.0.0/4, a reserved range.
func (b *Backend) SetAddresses(f func(n int) string) {
	c := b.lock()
	defer c.mu.Unlock()
	c.addresses.generate = f
}

// ReuseAddresses says whether a pod that turns Ready takes the address that was freed last, by a
// pod that failed, vanished or was deleted. By default no address is used twice.
func (b *Backend) ReuseAddresses(reuse bool) {
	c := b.lock()
	defer c.mu.Unlock()
	c.addresses.reuse = reuse
}

type addresses struct {
	generate func(n int) string
	made     int
	reuse    bool
	freed    []string // without reuse only the last, in case that it is turned on
}

func (a *addresses) take() string {
	if n := len(a.freed); a.reuse && n > 0 {
		address := a.freed[n-1]
		a.freed = a.freed[:n-1]
		return address
	}
	a.made++
	n := a.made
	if a.generate != nil {
		return a.generate(n)
	}
	ip := netip.AddrFrom4([4]byte{240 | byte(n>>24), byte(n >> 16), byte(n >> 8), byte(n)})
	return netip.AddrPortFrom(ip, 8888).String()
}

func (a *addresses) free(address string) {
	if !a.reuse {
		a.freed = nil
	}
	a.freed = append(a.freed, address)
}

// ChangeAddress gives the named pod another host:port under the same name, as when its sandbox is made anew.
func (b *Backend) ChangeAddress(name, address string) {
	b.alter(name, func(s *backend.Status) { setAddress(&s.Pod, address) })
}

func setAddress(p *backend.Pod, address string) { p.Address, p.DirectAddress = address, address }
