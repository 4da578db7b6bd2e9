package units

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestParseBytes(t *testing.T) {
	for text, want := range map[string]int64{
		"70GiB": 70 << 30, " 70 gib ": 70 << 30, "1.5GB": 1.5e9, "2G": 2e9, "512Mi": 512 << 20,
		".5KiB": 512, "4096": 4096, "12 bytes": 12, "1TB": 1e12,
	} {
		got, err := ParseBytes(text)
		require.NoError(t, err)
		require.Equal(t, want, got, text)
	}
	for _, text := range []string{"", "GiB", "0", "0.1", "-1GB", "1,5GB", "NaN", "8EiB", "99999EB", "70 gigs", "1GB/s"} {
		_, err := ParseBytes(text)
		require.ErrorContains(t, err, `"`+text+`"`)
	}
}

func TestParseBandwidth(t *testing.T) {
	for _, text := range []string{"400Gb/s", "400Gbps", "400gbit/s", "400 GBit/sec", "50GB/s", "50 gBps", "0.4Tb/s", "50gbytes/s"} {
		got, err := ParseBandwidth(text)
		require.NoError(t, err)
		require.InDelta(t, 50e9, got, 1, text)
	}
	for text, cause := range map[string]string{"400": "400Gb/s", "0Gb/s": "positive", "400G": "unit", "-1GB/s": "positive", "": "unit"} {
		_, err := ParseBandwidth(text)
		require.ErrorContains(t, err, cause)
	}
}

func TestFormats(t *testing.T) {
	for size, want := range map[int64]string{0: "0 B", 12: "12 B", 12025908429: "11.2 GiB", -2048: "-2.00 KiB", math.MinInt64: "-8.00 EiB"} {
		require.Equal(t, want, Bytes(size))
	}
	for seconds, want := range map[float64]string{
		0: "0 s", 3e-6: "3.00 µs", 0.0123: "12.3 ms", 0.9999: "1.00 s", 4.1: "4.10 s", 59.99: "1 min 00 s", 200: "3 min 20 s",
		3599.9: "1 h 00 min", 7500: "2 h 05 min", 3 * 86400: "3 d 00 h", -2: "-2.00 s", math.Inf(1): "+Inf s",
	} {
		require.Equal(t, want, Seconds(seconds))
	}
	for count, want := range map[float64]string{0: "0", 259: "259", 52100: "52.1 k", 999999: "1.00 M", 124439808: "124 M", 8030261248: "8.03 B"} {
		require.Equal(t, want, Count(count))
	}
}

func TestFormattedSizesParseBack(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		size := 1 + random.Int64N(1<<random.IntN(62))
		got, err := ParseBytes(Bytes(size))
		require.NoError(t, err)
		require.InEpsilon(t, size, got, 0.006)
	}
}
