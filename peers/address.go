package peers

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// An endpoint is a host and a port, either of which may be left open.
type endpoint struct {
	host string
	port uint16
}

func (e endpoint) String() string { return net.JoinHostPort(e.host, strconv.Itoa(int(e.port))) }

// hostName matches a DNS name. Its last label is not all digits, so a mistyped IP address is not one.
var hostName = regexp.MustCompile(`^([\w-]{1,63}\.)*[\w-]*[A-Za-z][\w-]*\.?$`)

func parseListen(text string) (endpoint, error) {
	host, port, err := net.SplitHostPort(text)
	if err != nil {
		if bad, ok := errors.AsType[*net.AddrError](err); ok {
			err = errors.New(bad.Err) // without the address, which the caller quotes
		}
		return endpoint{}, err
	}
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil {
		return endpoint{}, errors.New("the port is not a number from 0 to 65535")
	}
	if _, err := netip.ParseAddr(host); err != nil && host != "" && (len(host) > 254 || !hostName.MatchString(host)) {
		return endpoint{}, errors.New("the host is neither an IP address nor a name")
	}
	return endpoint{host, uint16(number)}, nil
}

func parseAdvertise(text string) (endpoint, error) {
	if _, err := netip.ParseAddr(text); err == nil {
		text = net.JoinHostPort(text, "0")
	} else if !strings.Contains(text, ":") || strings.HasSuffix(text, "]") {
		text += ":0"
	}
	e, err := parseListen(text)
	if ip, _ := netip.ParseAddr(e.host); ip.Unmap().IsUnspecified() || ip.IsMulticast() {
		return endpoint{}, errors.New("the host is not the address of one machine")
	}
	return e, err
}

// publish returns where others can find a listener.
func publish(listen, advertise endpoint, bound netip.AddrPort, own func() ([]candidate, error)) (endpoint, error) {
	e := endpoint{advertise.host, cmp.Or(advertise.port, bound.Port())}
	switch {
	case e.host != "":
	case !bound.Addr().Unmap().IsUnspecified():
		e.host = listen.host
	default: // Go listens on both IPv4 and IPv6 for any wildcard
		all, err := own()
		if err != nil {
			return endpoint{}, err
		}
		all = slices.DeleteFunc(all, func(c candidate) bool { return !c.ip.IsGlobalUnicast() && !c.ip.IsLoopback() })
		if len(all) == 0 {
			return endpoint{}, errors.New("no interface has one")
		}
		e.host = slices.MinFunc(all, func(a, b candidate) int { return a.rank() - b.rank() }).ip.String()
	}
	return e, nil
}

// A candidate is one of this machine's addresses.
type candidate struct {
	ip     netip.Addr
	routed bool // its interface has the default route for its family
	idle   bool // its interface has no carrier, like a bridge with nothing on it
}

// rank is lower for a better address.
func (c candidate) rank() int {
	rank := 0
	for _, flaw := range []bool{c.ip.IsLoopback(), !c.routed, c.idle, !c.ip.Is4()} { // the worst first
		rank *= 2
		if flaw {
			rank++
		}
	}
	return rank
}

// ownAddresses lists the addresses of the interfaces that are up. It sends nothing.
func ownAddresses() ([]candidate, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	// Where these files are missing, no interface is preferred.
	routes4, _ := os.ReadFile("/proc/net/route")
	routes6, _ := os.ReadFile("/proc/net/ipv6_route")
	default4, default6 := ipv4Routes.defaultInterface(string(routes4)), ipv6Routes.defaultInterface(string(routes6))

	var all []candidate
	for _, i := range interfaces {
		if i.Flags&net.FlagUp == 0 {
			continue
		}
		addrs, err := i.Addrs()
		if err != nil {
			return nil, fmt.Errorf("interface %s: %w", i.Name, err)
		}
		for _, addr := range addrs {
			if prefix, err := netip.ParsePrefix(addr.String()); err == nil {
				ip := prefix.Addr()
				routed := ip.Is4() && i.Name == default4 || ip.Is6() && i.Name == default6
				all = append(all, candidate{ip: ip, routed: routed, idle: i.Flags&net.FlagRunning == 0})
			}
		}
	}
	return all, nil
}

// A routeFormat gives the columns of one of Linux's tables of routes.
type routeFormat struct{ name, mask, flags, metric, metricBase int }

var (
	ipv4Routes = routeFormat{name: 0, mask: 7, flags: 3, metric: 6, metricBase: 10}
	ipv6Routes = routeFormat{name: 9, mask: 1, flags: 8, metric: 5, metricBase: 16}
)

// defaultInterface returns the interface of the cheapest default route, or "" if there is none.
func (f routeFormat) defaultInterface(table string) string {
	const up, reject = 0x1, 0x200
	var best string
	var lowest uint64
	for line := range strings.Lines(table) {
		row := strings.Fields(line)
		if len(row) < 10 || strings.Trim(row[f.mask], "0") != "" {
			continue
		}
		flags, _ := strconv.ParseUint(row[f.flags], 16, 32)
		metric, _ := strconv.ParseUint(row[f.metric], f.metricBase, 32)
		if flags&(up|reject) == up && (best == "" || metric < lowest) {
			best, lowest = row[f.name], metric
		}
	}
	return best
}
