package peers

import (
	"net"
	"net/netip"
	"slices"
	"sync"
)

// lobbySize bounds the file descriptors and memory that strangers can hold.
const lobbySize = 256

// A lobby holds the connections that have not yet proved a key.
type lobby struct {
	mu      sync.Mutex // guards all below
	waiting []net.Conn // oldest first
	from    map[netip.Addr]int
}

// enter always finds room, since to refuse a newcomer would let strangers lock peers out. It closes
// the oldest connection of the busiest address, so a flood from one pod displaces only itself.
func (l *lobby) enter(c net.Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.waiting) == lobbySize {
		oldest := slices.MaxFunc(l.waiting, func(a, b net.Conn) int { return l.from[source(a)] - l.from[source(b)] })
		l.remove(oldest)
		oldest.Close()
	}
	if l.from == nil {
		l.from = map[netip.Addr]int{}
	}
	l.waiting = append(l.waiting, c)
	l.from[source(c)]++
}

func (l *lobby) leave(c net.Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.remove(c)
}

func (l *lobby) remove(c net.Conn) {
	i := slices.Index(l.waiting, c)
	if i < 0 {
		return
	}
	l.waiting = slices.Delete(l.waiting, i, i+1)
	from := source(c)
	if l.from[from]--; l.from[from] == 0 {
		delete(l.from, from)
	}
}

func source(c net.Conn) netip.Addr {
	addr, _ := c.RemoteAddr().(*net.TCPAddr)
	return addr.AddrPort().Addr()
}
