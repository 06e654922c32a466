package loan

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// This file is a message's bytes: its fields in a fixed order, as varints and counted text. A later
// release adds fields only at the end. Those that a reader does not know it ignores, and those that
// are missing are zero. With package json or gob, a borrowed lease misses its speed target.

var errMalformed = errors.New("a malformed message")

// Append appends the message's bytes.
func (m *Message) Append(b []byte) []byte {
	c := codec{bytes: b}
	m.walk(&c)
	return c.bytes
}

// Decode reads a message, and checks that it has all that its kind needs.
func Decode(b []byte) (m Message, err error) {
	c := codec{bytes: b, reading: true}
	if m.walk(&c); c.failed {
		return Message{}, errMalformed
	}
	if !m.Valid() {
		return Message{}, fmt.Errorf("an incomplete message of kind %d", m.Kind)
	}
	return m, nil
}

// walk writes or reads each field.
func (m *Message) walk(c *codec) {
	number(c, &m.Kind)
	number(c, &m.Shard, &m.Count)
	number(c, &m.Term)
	number(c, &m.ID)
	number(c, &m.IdleFor, &m.BusyFor, &m.Patience)
	c.flags(&m.Standing, &m.Stopped, &m.Declined, &m.Again, &m.ExistingOnly, &m.Discard, &m.All, &m.Hung, &m.Peek, &m.Reserved)
	c.text(&m.Instance, &m.Text)
	c.list(&m.Borrowers)
	if f := optional(c, &m.Function); f != nil {
		c.text(&f.Tenant, &f.Name, &f.Version, &f.Environment, &f.Labels)
		number(c, &f.Concurrency, &f.MaxPods, &f.Mode)
		number(c, &f.IdleTimeout, &f.MaxLife)
		c.flags(&f.Exact)
	}
	if p := optional(c, &m.Pod); p != nil {
		c.text(&p.Name, &p.Address, &p.DirectAddress, &p.LoaderAddress, &p.Token, &p.Dir, &p.Node)
	}
	if f := optional(c, &m.Failure); f != nil {
		c.text(&f.Text)
		c.list(&f.Sentinels)
		if e := optional(c, &f.End); e != nil {
			c.text(&e.Pod, &e.Reason, (*string)(&e.Cause.Kind), &e.Detail, &e.Output)
			number(c, &e.Cause.ExitCode)
		}
	}
}

// A codec has the bytes that have been written, or that are still to be read.
type codec struct {
	bytes           []byte
	reading, failed bool
}

func number[T ~uint8 | ~int | ~int64 | ~uint64](c *codec, values ...*T) {
	for _, value := range values {
		if !c.reading {
			c.bytes = binary.AppendUvarint(c.bytes, uint64(*value))
		} else if n, size := binary.Uvarint(c.bytes); size > 0 && uint64(T(n)) == n {
			*value, c.bytes = T(n), c.bytes[size:]
		} else if len(c.bytes) > 0 {
			c.bytes, c.failed = nil, true
		}
	}
}

// count is the length of what follows, of which each part takes at least a byte.
func (c *codec) count(n int) int {
	if number(c, &n); c.reading && (n < 0 || n > len(c.bytes)) {
		c.bytes, c.failed, n = nil, true, 0
	}
	return n
}

func (c *codec) text(values ...*string) {
	for _, value := range values {
		if n := c.count(len(*value)); c.reading {
			*value, c.bytes = string(c.bytes[:n]), c.bytes[n:]
		} else {
			c.bytes = append(c.bytes, *value...)
		}
	}
}

func (c *codec) list(values *[]string) {
	if n := c.count(len(*values)); c.reading && n > 0 {
		*values = make([]string, n)
	}
	for i := range *values {
		c.text(&(*values)[i])
	}
}

// flags are the bits of one number.
func (c *codec) flags(values ...*bool) {
	var bits uint64
	for i, value := range values {
		if *value {
			bits |= 1 << i
		}
	}
	if number(c, &bits); c.reading {
		for i, value := range values {
			*value = bits&(1<<i) != 0
		}
	}
}

func optional[T any](c *codec, value **T) *T {
	present := *value != nil
	if c.flags(&present); c.reading && present {
		*value = new(T)
	}
	return *value
}
