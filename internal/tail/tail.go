// Package tail finds the last lines of a pod's output.
package tail

import "bytes"

// Lines returns the last n lines of text, or all of it if n is not positive. An unfinished line counts.
func Lines(text []byte, n int) []byte {
	if n <= 0 {
		return text
	}
	end := len(bytes.TrimSuffix(text, []byte("\n")))
	for ; n > 0 && end >= 0; n-- {
		end = bytes.LastIndexByte(text[:end], '\n')
	}
	return text[end+1:]
}
