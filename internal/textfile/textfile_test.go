package textfile

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestEveryEncodingGivesTheSameText(t *testing.T) {
	for _, text := range []string{"{}", "café 😀\r\nsecond line\n", "Привет, как дела?\n", "一行目です。\n二行目です。\n三行目。\n"} {
		forms := [][]byte{[]byte(text), []byte(utf8Mark + text), []byte(utf8Mark + utf8Mark + text)}
		for _, wide := range wideEncodings {
			encoded, err := wide.codec.NewEncoder().Bytes([]byte(text))
			require.NoError(t, err)
			forms = append(forms, append([]byte(wide.mark), encoded...))
			if wide.unitSize == 2 {
				forms = append(forms, encoded)
			}
		}
		for _, form := range forms {
			got, err := Decode(form)
			require.NoError(t, err, "%q", form)
			require.Equal(t, text, string(got), "%q", form)
		}
	}
}

func TestDecodeKeepsLegacyAndStrayBytes(t *testing.T) {
	got, err := Decode([]byte("caf\xe9 \x00"))
	require.NoError(t, err)
	require.Equal(t, "caf\xe9 \x00", string(got))
}

func TestDecodeRefusals(t *testing.T) {
	_, err := Decode([]byte("\xff\xfea\x00b"))
	require.ErrorContains(t, err, "cut off")
	_, err = Decode(make([]byte, 100))
	require.ErrorIs(t, err, ErrBinary)
}

func TestRead(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "a.txt")
	_, err := Read(path, 5)
	require.ErrorIs(t, err, fs.ErrNotExist)

	require.NoError(t, os.WriteFile(path, []byte("hello"), 0o600))
	got, err := Read(path, 5)
	require.NoError(t, err)
	require.Equal(t, "hello", string(got))

	_, err = Read(path, 4)
	require.ErrorIs(t, err, ErrTooLarge)
	require.ErrorContains(t, err, path)

	_, err = Read(dir, 5)
	require.ErrorContains(t, err, "directory")
}
