package unpack

import (
	"archive/zip"
	"encoding/binary"
	"hash/crc32"
	"unicode/utf8"
)

// codePage437 is the upper half of the character set that a zip's names have by default.
var codePage437 = []rune("ÇüéâäàåçêëèïîìÄÅÉæÆôöòûùÿÖÜ¢£¥₧ƒáíóúñÑªº¿⌐¬½¼¡«»░▒▓│┤╡╢╖╕╣║╗╝╜╛┐" +
	"└┴┬├─┼╞╟╚╔╩╦╠═╬╧╨╤╥╙╘╒╓╫╪┘┌█▄▌▐▀αßΓπΣσµτΦΘΩδ∞φε∩≡±≥≤⌠⌡÷≈°∙·√ⁿ²■\u00a0")

// zipName returns an entry's name in UTF-8. Tools on Windows write it in a code page, and some add
// a field with a version, the checksum of that name, and the true one.
func zipName(h *zip.FileHeader) string {
	const unicodePath, dos = 0x7075, 0
	le := binary.LittleEndian
	for extra := h.Extra; len(extra) >= 4; {
		id, end := le.Uint16(extra), min(4+int(le.Uint16(extra[2:])), len(extra))
		field := extra[4:end]
		if id == unicodePath && len(field) > 5 && le.Uint32(field[1:]) == crc32.ChecksumIEEE([]byte(h.Name)) {
			return string(field[5:])
		}
		extra = extra[end:]
	}
	if utf8.ValidString(h.Name) || h.CreatorVersion>>8 != dos {
		return h.Name
	}
	name := make([]rune, len(h.Name))
	for i, b := range []byte(h.Name) {
		if name[i] = rune(b); b >= 128 {
			name[i] = codePage437[b-128]
		}
	}
	return string(name)
}
