package loan

import (
	"encoding/hex"
	"reflect"
	"testing"

	"github.com/google/go-cmp/cmp"
)

// fill gives every field a value of its own.
func fill(v reflect.Value, n *int64) {
	switch *n++; v.Kind() {
	case reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		fill(v.Elem(), n)
	case reflect.Struct:
		for i := range v.NumField() {
			fill(v.Field(i), n)
		}
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		fill(v.Index(0), n)
	case reflect.String:
		v.SetString(string('A' + rune(*n)))
	case reflect.Bool:
		v.SetBool(true)
	case reflect.Int, reflect.Int64:
		v.SetInt(*n)
	case reflect.Uint8, reflect.Uint64:
		v.SetUint(uint64(*n))
	}
}

func full() (m Message) {
	fill(reflect.ValueOf(&m).Elem(), new(int64))
	m.Kind = Grant
	return m
}

// These bytes are version 1 of the protocol. A later release may only add to their end.
const fullMessage = "2103300405313233ff07016d017001016f01014a014b014c014d01530d0e100f110101015701580159015a015b015c015d01016001016201016501660168016a016b28"

func TestEveryFieldCrossesInTheSameBytes(t *testing.T) {
	m := full()
	if got := hex.EncodeToString(m.Append(nil)); got != fullMessage {
		t.Errorf("the bytes are %s", got)
	}
	got, err := Decode(append(m.Append(nil), "a later release's fields"...))
	if diff := cmp.Diff(m, got); diff != "" || err != nil {
		t.Errorf("%v (-sent +read):\n%s", err, diff)
	}
}

func TestFieldsThatAnEarlierReleaseLacksAreZero(t *testing.T) {
	if got, err := Decode([]byte{byte(Return), 3}); err != nil || !cmp.Equal(got, Message{Kind: Return, Shard: 3}) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestAMessageThatLacksWhatItsKindNeedsIsRefused(t *testing.T) {
	for name, m := range map[string]Message{
		"no function": {Kind: Ask}, "no pod": {Kind: Grant}, "no failure": {Kind: Refuse},
		"no such shard": {Kind: Return, Shard: Own + 1}, "a negative shard": {Kind: Return, Shard: -1}, "a negative time": {Kind: Return, IdleFor: -1},
		"another shard's function": {Kind: Ask, Shard: 1, Function: &Function{Key: Key{Name: "f"}}},
	} {
		if _, err := Decode(m.Append(nil)); err == nil {
			t.Errorf("a message with %s was read", name)
		}
	}
}

func FuzzDecode(f *testing.F) {
	m := full()
	f.Add(m.Append(nil))
	f.Add(m.Append(nil)[:20])
	f.Add([]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff})
	f.Fuzz(func(t *testing.T, b []byte) {
		m, err := Decode(b)
		if err != nil {
			return
		}
		if again, err := Decode(m.Append(nil)); err != nil || !cmp.Equal(m, again) {
			t.Errorf("%+v came back as %+v, %v", m, again, err)
		}
	})
}
