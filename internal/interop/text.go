package interop

// Text is a gRPC codec whose messages are strings, so that no test needs generated code.
type Text struct{}

func (Text) Name() string                  { return "text" }
func (Text) Marshal(v any) ([]byte, error) { return []byte(v.(string)), nil }
func (Text) Unmarshal(data []byte, v any) error {
	*v.(*string) = string(data)
	return nil
}
