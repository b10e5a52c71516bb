package download_test

import (
	"maps"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/sluice/sluice/internal/format/download"
	"github.com/sluice/sluice/internal/testing/reference"
)

func decode(file string) (map[string]string, error) {
	text, err := download.ReadJSON("f.json", strings.NewReader(file), int64(len(file)))
	if err != nil {
		return nil, err
	}
	var values map[string]string
	err = download.DecodeJSON("f.json", text, &values)
	return values, err
}

func TestJSONGivesTheSameValuesHoweverItIsSaved(t *testing.T) {
	const file = "{\n  \"  a\": \"  é\\n\\t \\\" \",\n\t\"b\":\n    \"\\\\\"\n}\n"
	want := map[string]string{"  a": "  é\n\t \" ", "b": `\`}
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(file)
	if err != nil {
		t.Fatal(err)
	}
	for name, saved := range map[string]string{
		"plain": file, "BOM": "\ufeff" + file, "UTF-16": utf16, "CRLF": strings.ReplaceAll(file, "\n", "\r\n"),
		"indented past the limit": strings.Repeat(" ", 33<<20) + file,
		"a key twice":             `{"b": "old",` + file[1:],
	} {
		if got, err := decode(saved); err != nil || !maps.Equal(got, want) {
			t.Errorf("%s: got %q, %v", name, got, err)
		}
	}
}

func TestAStrayByteSpoilsOnlyItsOwnString(t *testing.T) {
	if got, err := decode("{\"path\": \"Jos\xe9\", \"a\": \"b\"}"); err != nil || got["a"] != "b" {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestBadJSONIsRefusedWithItsCause(t *testing.T) {
	for want, file := range map[string]string{
		"is empty":                  "\ufeff",
		"not valid JSON at line 3":  "{\r\n  \"a\": \"b\",\r\n  oops\r\n}",
		"at line 2: unexpected EOF": "{\n  \"a\": \"b",
		`within "/a"`:               `{"a": 1}`,
		"apart from indentation":    "{" + strings.Repeat(" ", 32<<20) + "}",
		"is not UTF-8":              "{" + strings.Repeat(" ", 4<<20) + "\"Jos\xe9\": \"\"}",
		"a key of 65537 bytes":      `{"` + strings.Repeat("~", 64<<10+1) + `" : ""}`,
		"nested 65 deep":            strings.Repeat(`{"]":[`, 32) + "[",
		"at line 1: unexpected EOF": "{" + strings.Repeat(" ", 4<<20) + "\"Jos\xc3",
		"not valid JSON at line 1":  "{\"a\": \"b,\n" + strings.Repeat(`"[": "",`, 99) + "}",
		"a string of 1048578 bytes": `{"a": "` + strings.Repeat(`\"`, 1<<19+1) + `"}`,
	} {
		_, err := decode(file)
		reference.Refused(t, err, "f.json", want)
	}
}
