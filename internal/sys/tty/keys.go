package tty

import (
	"bufio"
	"bytes"
	"strings"
)

const (
	ctrlC      = "\x03"
	ctrlD      = "\x04"
	escape     = "\x1b"
	pasteStart = escape + "[200~"
	pasteEnd   = escape + "[201~"
)

func ctrl(letter byte) string { return string(letter & 0x1f) }

// actions holds what each key does, by the bytes that terminals send for it.
var actions = func() map[string]func(*editor) {
	actions := map[string]func(*editor){}
	bind := func(action func(*editor), keys ...string) {
		for _, key := range keys {
			actions[key] = action
		}
	}
	bind(move((*editor).previous), ctrl('B'), escape+"[D", escape+"OD")
	bind(move((*editor).next), ctrl('F'), escape+"[C", escape+"OC")
	bind(move((*editor).previousWord), escape+"b", escape+"[1;5D", escape+"[1;3D")
	bind(move((*editor).nextWord), escape+"f", escape+"[1;5C", escape+"[1;3C")
	bind(move((*editor).lineStart), ctrl('A'), escape+"[H", escape+"OH", escape+"[1~", escape+"[7~")
	bind(move((*editor).lineEnd), ctrl('E'), escape+"[F", escape+"OF", escape+"[4~", escape+"[8~")
	bind(erase((*editor).previous), ctrl('H'), "\x7f")
	bind(erase((*editor).next), ctrlD, escape+"[3~")
	bind(erase((*editor).previousWord), ctrl('W'), escape+"\x7f")
	bind(erase((*editor).start), ctrl('U'))
	bind(erase((*editor).lineEnd), ctrl('K'))
	bind((*editor).older, ctrl('P'), escape+"[A", escape+"OA")
	bind((*editor).newer, ctrl('N'), escape+"[B", escape+"OB")
	bind((*editor).newLine, escape+"\r")
	return actions
}()

// readKey returns a byte of text, or all that one key sends. An escape that opens nothing known stands alone.
func readKey(keys *bufio.Reader) (string, error) {
	first, err := keys.ReadByte()
	if err != nil || first != escape[0] {
		return string([]byte{first}), err
	}
	key := []byte{first}
	for {
		b, err := keys.ReadByte()
		if err != nil {
			return "", err
		}
		switch key = append(key, b); {
		case actions[string(key)] != nil, len(key) > 2 && b >= '@':
			return string(key), nil
		case len(key) == 2 && b != '[' && b != 'O', b < ' ':
			return escape, keys.UnreadByte()
		}
	}
}

var lineEndings = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// readPaste returns the text up to the end of a paste.
func readPaste(keys *bufio.Reader) (string, error) {
	var paste []byte
	for !bytes.HasSuffix(paste, []byte(pasteEnd)) {
		more, err := keys.ReadBytes(pasteEnd[len(pasteEnd)-1])
		if err != nil {
			return "", err
		}
		paste = append(paste, more...)
	}
	return lineEndings.Replace(string(paste[:len(paste)-len(pasteEnd)])), nil
}
