package rendezvous

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzReadFrame(f *testing.F) {
	f.Add([]byte("\x01\x01\x00\x02\x00\x00\x00\x00\x00\x00\x00kvv"))
	f.Add([]byte("\x01\x00\x00\x00\x00\x00\x00\x02\x00\x00\x00short"))
	f.Add([]byte("\x02\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff"))
	f.Add([]byte("GET /healthz HTTP/1.1\r\n\r\n"))
	f.Fuzz(func(t *testing.T, data []byte) {
		reader := bytes.NewReader(data)
		parsed, err := readFrame(reader)
		if err != nil {
			return
		}
		var encoded bytes.Buffer
		require.NoError(t, writeFrame(&encoded, parsed))
		require.Equal(t, data[:len(data)-reader.Len()], encoded.Bytes())
	})
}
