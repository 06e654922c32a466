package peers

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
	"testing"
)

func TestABadConfigSaysWhatIsWrong(t *testing.T) {
	for config, want := range map[Config]string{
		{}:                        `Config.Listen is "": missing port`,
		{Listen: "8082"}:          "missing port",
		{Listen: ":"}:             "not a number",
		{Listen: ":65536"}:        "not a number",
		{Listen: "::1:8082"}:      "too many colons",
		{Listen: "a b:8082"}:      "neither an IP address nor a name",
		{":0", "0.0.0.0"}:         `Config.Advertise is "0.0.0.0": the host is not the address of one machine`,
		{":0", "[::]:8082"}:       "one machine",
		{":0", "224.0.0.1"}:       "one machine",
		{":0", "8082"}:            "neither an IP address nor a name",
		{":0", "10.0.0.256"}:      "neither an IP address nor a name",
		{":0", "$(POD_IP):8082"}:  "neither an IP address nor a name",
		{":0", "router:-1"}:       "not a number",
		{":0", "https://router"}:  "not a number",
		{":0", "https://host:80"}: "too many colons",
	} {
		if _, err := New(config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("New(%+v): %v, want %q", config, err, want)
		}
	}
}

func TestTheAddressThatIsPublished(t *testing.T) {
	plain := func(ip string) candidate { return candidate{ip: netip.MustParseAddr(ip)} }
	routed := func(ip string) candidate { return candidate{ip: netip.MustParseAddr(ip), routed: true} }
	idle := func(ip string) candidate { return candidate{ip: netip.MustParseAddr(ip), idle: true} }
	for _, c := range []struct {
		listen, advertise, bound string
		own                      []candidate
		want                     string
	}{
		{listen: "localhost:0", bound: "127.0.0.1:7", want: "localhost:7"},
		{listen: "[::1]:7", bound: "[::1]:7", want: "[::1]:7"},
		{advertise: "router-0.routers", want: "router-0.routers:7"},
		{advertise: "10.0.0.1:9", want: "10.0.0.1:9"},
		{advertise: "10.0.0.1:0", want: "10.0.0.1:7"},
		{advertise: "fd00::1", want: "[fd00::1]:7"},
		{advertise: "[fd00::1]", want: "[fd00::1]:7"},
		{advertise: ":9", own: []candidate{plain("10.0.0.1")}, want: "10.0.0.1:9"},
		{listen: "0.0.0.0:7", bound: "0.0.0.0:7", own: []candidate{plain("10.0.0.1")}, want: "10.0.0.1:7"},
		{own: []candidate{plain("172.17.0.1"), routed("fd00::1"), routed("10.0.0.1"), routed("10.0.0.2")}, want: "10.0.0.1:7"},
		{own: []candidate{plain("172.17.0.1"), routed("169.254.0.2"), routed("fe80::1"), routed("fd00::1")}, want: "[fd00::1]:7"},
		{own: []candidate{idle("172.17.0.1"), plain("fd00::1"), plain("10.0.0.1")}, want: "10.0.0.1:7"},
		{own: []candidate{routed("127.0.0.1"), idle("fd00::1")}, want: "[fd00::1]:7"},
		{own: []candidate{plain("::1"), plain("fe80::1"), plain("127.0.0.1")}, want: "127.0.0.1:7"},
		{own: []candidate{plain("fe80::1")}, want: "no interface has one"},
	} {
		p := must(New(Config{Listen: cmp.Or(c.listen, ":0"), Advertise: c.advertise})).(*channel)
		bound := netip.MustParseAddrPort(cmp.Or(c.bound, "[::]:7"))
		e, err := publish(p.listen, p.advertise, bound, func() ([]candidate, error) { return slices.Clone(c.own), nil })
		got := e.String()
		if err != nil {
			got = err.Error()
		}
		if got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

func TestThisMachineHasAnAddressToPublish(t *testing.T) {
	e, err := publish(endpoint{}, endpoint{}, netip.MustParseAddrPort("[::]:7"), ownAddresses)
	if err != nil {
		t.Fatal(err)
	}
	t.Logf("%v, of %+v", e, must(ownAddresses()))
}

func TestTheCheapestDefaultRouteNamesTheInterface(t *testing.T) {
	const table4 = `Iface	Destination	Gateway 	Flags	RefCnt	Use	Metric	Mask		MTU	Window	IRTT
docker0	000011AC	00000000	0001	0	0	0	0000FFFF	0	0	0
tun0	00000000	0100080A	0003	0	0	0	00000080	0	0	0
wlan0	00000000	0101A8C0	0003	0	0	600	00000000	0	0	0
eth0	00000000	0100000A	0003	0	0	100	00000000	0	0	0
`
	table6 := strings.ReplaceAll(`fd000000000000000000000000000000 40 Z 00 Z 00000100 00000001 00000000 00000001 eth0
Z 00 Z 00 Z 00000000 00000001 00000000 00200201 lo
Z 00 Z 00 fd000000000000000000000000000001 00000a00 00000001 00000000 00000003 eth2
Z 00 Z 00 fd000000000000000000000000000001 00000400 00000001 00000000 00000003 eth1
`, "Z", strings.Repeat("0", 32))
	got := []string{ipv4Routes.defaultInterface(table4), ipv6Routes.defaultInterface(table6), ipv4Routes.defaultInterface("")}
	if want := []string{"eth0", "eth1", ""}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func FuzzAnAddressThatIsAcceptedCanBePublished(f *testing.F) {
	for _, text := range []string{"10.0.0.7", "[::1]:8082", "fe80::1%eth0", "router-0.peers.svc.:1", ":0", "[a]", "0.0.0.0"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		e, err := parseAdvertise(text)
		if err != nil {
			return
		}
		if again, err := parseListen(e.String()); err != nil || again != e {
			t.Errorf("%q is published as %q, which reads as %+v, %v", text, e, again, err)
		}
	})
}

func FuzzTheDefaultRouteIsOneOfTheTables(f *testing.F) {
	f.Add("eth0 00000000 0100000A 0003 0 0 100 00000000 0 0 0\n")
	f.Add("00 00 00 00 fe80 00000400 1 0 00000003 eth1\n")
	f.Fuzz(func(t *testing.T, table string) {
		for _, format := range []routeFormat{ipv4Routes, ipv6Routes} {
			if name := format.defaultInterface(table); name != "" && !slices.Contains(strings.Fields(table), name) {
				t.Errorf("%q is not in the table", name)
			}
		}
	})
}
