package textfile_test

import (
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/sluice/sluice/internal/format/textfile"
	"github.com/sluice/sluice/internal/testing/reference"
)

const limit = 1 << 10

func write(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "f.json")
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
	return path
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
		"a key twice": `{"b": "old",` + file[1:],
	} {
		var got map[string]string
		if err := textfile.ReadJSON(write(t, saved), limit, &got); err != nil || !maps.Equal(got, want) {
			t.Errorf("%s: got %q, %v", name, got, err)
		}
	}
}

func TestAStrayByteSpoilsOnlyItsOwnString(t *testing.T) {
	var got map[string]string
	if err := textfile.ReadConfig(write(t, "{\"path\": \"Jos\xe9\", \"a\": \"b\"}"), limit, &got); err != nil || got["a"] != "b" {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestPythonsInfinityAndNaNReadAsStrings(t *testing.T) {
	var got map[string]string
	err := textfile.ReadConfig(write(t, `{"a": Infinity, "b":-Infinity, "NaN": "\" NaN \\", "c": NaN}`), limit, &got)
	if want := map[string]string{"a": "Infinity", "b": "-Infinity", "NaN": `" NaN \`, "c": "NaN"}; err != nil || !maps.Equal(got, want) {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestBadJSONIsRefusedWithItsCause(t *testing.T) {
	for want, path := range map[string]string{
		"is empty":                  write(t, "\ufeff"),
		"HTML page":                 write(t, "<html>"),
		"not valid JSON at line 3":  write(t, "{\r\n  \"a\": \"b\",\r\n  oops\r\n}"),
		"not valid JSON at line 1":  write(t, "{\"a\": \"b,\n\"c\": \"d\"}"),
		"at line 2: unexpected end": write(t, "{\n  \"a\": \"b"),
		"cannot unmarshal number":   write(t, `{"a": 1}`),
		"over the limit of 1024":    write(t, "{"+strings.Repeat(" ", limit)+"}"),
		"is not a regular file":     t.TempDir(),
	} {
		reference.Refused(t, textfile.ReadConfig(path, limit, new(map[string]string)), path, want)
	}
}
