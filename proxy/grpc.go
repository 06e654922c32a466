package proxy

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"
)

const grpcType = "application/grpc"

var errGRPCDeadline = fmt.Errorf("the gRPC call's deadline passed: %w", context.DeadlineExceeded)

// isGRPC is false for gRPC-Web, which is ordinary HTTP.
func isGRPC(h http.Header) bool {
	name, _, _ := strings.Cut(mediaType(h), "+")
	return name == grpcType
}

// grpcCodes has the gRPC status for each one that Status returns.
var grpcCodes = map[int]string{
	http.StatusBadRequest:            "13", // INTERNAL
	http.StatusNotFound:              "12", // UNIMPLEMENTED
	http.StatusRequestEntityTooLarge: "8",  // RESOURCE_EXHAUSTED
	http.StatusTooManyRequests:       "8",
	http.StatusInternalServerError:   "13",
	http.StatusBadGateway:            "14", // UNAVAILABLE
	http.StatusServiceUnavailable:    "14",
	http.StatusGatewayTimeout:        "4", // DEADLINE_EXCEEDED
}

func setGRPCStatus(h http.Header, prefix string, status int) {
	h[prefix+"Grpc-Status"] = []string{grpcCodes[status]}
	h[prefix+"Grpc-Message"] = []string{http.StatusText(status)}
}

// A grpc-timeout is at most eight digits, and then the letter of a unit.
const (
	grpcUnitLetters = "numSMH"
	grpcMaxCount    = 99_999_999
)

var grpcUnits = [...]time.Duration{time.Nanosecond, time.Microsecond, time.Millisecond, time.Second, time.Minute, time.Hour}

// grpcTimeout reports false for a header that is missing, malformed or as good as endless.
func grpcTimeout(h http.Header) (time.Duration, bool) {
	values := h["Grpc-Timeout"]
	if len(values) != 1 || values[0] == "" {
		return 0, false
	}
	text := values[0]
	count, err := strconv.ParseUint(text[:len(text)-1], 10, 64)
	unit := strings.IndexByte(grpcUnitLetters, text[len(text)-1])
	if err != nil || unit < 0 || count > grpcMaxCount || time.Duration(count) > math.MaxInt64/grpcUnits[unit] {
		return 0, false
	}
	return time.Duration(count) * grpcUnits[unit], true
}

// passDeadline tells the function how much of a gRPC call's time the wait for a pod has left it.
func (c *call) passDeadline(h http.Header) error {
	if c.grpcDeadline.IsZero() {
		return nil
	}
	left := time.Until(c.grpcDeadline)
	if left <= 0 {
		return errGRPCDeadline
	}
	for i, unit := range grpcUnits {
		if count := (left-1)/unit + 1; count <= grpcMaxCount {
			h.Set("Grpc-Timeout", fmt.Sprintf("%d%c", count, grpcUnitLetters[i]))
			break
		}
	}
	return nil
}

// blameDeadline explains a failure past a gRPC call's deadline, when a server just resets the stream.
func (c *call) blameDeadline(err error) error {
	if c.grpcDeadline.IsZero() || time.Now().Before(c.grpcDeadline) || errors.Is(err, http.ErrBodyReadAfterClose) {
		return err
	}
	return fmt.Errorf("%w (%v)", errGRPCDeadline, err)
}
