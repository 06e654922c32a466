package kube

import (
	"context"
	"errors"
	"net"
	"os"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"github.com/poolmgr/poolmgr/backend"
)

func TestAProbeGoesToTheSidecarIfThereIsOneAndTakesARefusalForAnAnswer(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	address := listener.Addr().String()
	for _, pod := range []backend.Pod{{DirectAddress: address}, {DirectAddress: "no port", LoaderAddress: address}} {
		if err := new(cluster).Probe(t.Context(), pod); err != nil {
			t.Fatal(err)
		}
		conn, err := listener.Accept()
		if err != nil {
			t.Fatal(err)
		}
		if n, _ := conn.Read(make([]byte, 1)); n > 0 {
			t.Error("the probe sent something")
		}
		conn.Close()
	}
	listener.Close()
	if err := new(cluster).Probe(t.Context(), backend.Pod{DirectAddress: address}); err != nil {
		t.Errorf("a refusal gave %v", err)
	}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if err := new(cluster).Probe(ended, backend.Pod{DirectAddress: address}); !errors.Is(err, context.Canceled) {
		t.Errorf("an ended context gave %v", err)
	}
}

func TestTroubleOnThisSideIsNotSilence(t *testing.T) {
	for errno, want := range map[syscall.Errno]bool{
		syscall.ETIMEDOUT: true, syscall.EHOSTUNREACH: true, syscall.ENETUNREACH: true,
		syscall.ECONNRESET: false, syscall.EMFILE: false, syscall.EADDRNOTAVAIL: false, syscall.EAGAIN: false,
	} {
		if got := isSilence(&net.OpError{Op: "dial", Err: os.NewSyscallError("connect", errno)}); got != want {
			t.Errorf("%v: silence is %t, want %t", errno, got, want)
		}
	}
}

func TestAvoidedNodesAreRuledOutInEachOfTheTemplatesTerms(t *testing.T) {
	type (
		terms        = []corev1.NodeSelectorTerm
		requirements = []corev1.NodeSelectorRequirement
	)
	name := func(operator corev1.NodeSelectorOperator, node string) corev1.NodeSelectorRequirement {
		return corev1.NodeSelectorRequirement{Key: "metadata.name", Operator: operator, Values: []string{node}}
	}
	requiring := func(own terms) *corev1.Affinity {
		return &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
			RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{NodeSelectorTerms: own},
		}}
	}
	a, b, gpu := name("NotIn", "a"), name("NotIn", "b"), requirements{{Key: "gpu", Operator: "Exists"}}
	for what, c := range map[string]struct {
		given corev1.PodSpec
		want  terms
	}{
		"no affinity":     {corev1.PodSpec{}, terms{{MatchFields: requirements{a, b}}}},
		"an avoided node": {corev1.PodSpec{NodeName: "a"}, terms{{MatchFields: requirements{a, b, name("In", "a")}}}},
		"terms": {
			corev1.PodSpec{Affinity: requiring(terms{{MatchExpressions: gpu}, {}, {MatchFields: requirements{name("In", "c")}}})},
			terms{{MatchExpressions: gpu, MatchFields: requirements{a, b}}, {}, {MatchFields: requirements{name("In", "c"), a, b}}},
		},
	} {
		avoid(&c.given, []string{"a", "b"})
		if diff := cmp.Diff(corev1.PodSpec{Affinity: requiring(c.want)}, c.given); diff != "" {
			t.Errorf("with %s (-want +got):\n%s", what, diff)
		}
	}
}
