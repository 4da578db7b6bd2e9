package main

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// slowLinks is an all-reduce on eight GPUs at a bus bandwidth of 17.5 GB/s.
const slowLinks = `# size count type redop root time algbw busbw #wrong time algbw busbw #wrong
1024 256 float sum -1 20 0.05 0.09 0 20 0.05 0.09 0
100000000 25000000 float sum -1 10000 10.00 17.50 0 10000 10.00 17.50 0
1000000000 250000000 float sum -1 100000 10.00 17.50 0 100000 10.00 17.50 0
`

func TestACalibratedProfileChangesTheEstimate(t *testing.T) {
	log, profile := fileHolding(t, "nccl.log", slowLinks), filepath.Join(t.TempDir(), "mine.json")
	o := invoke(t, "calibrate --gpu a100-80gb --nccl-log", log, "-o", profile)
	require.Zero(t, o.status, o.stderr)
	require.Contains(t, o.stdout, "link_bandwidth")
	comm := func(gpu string) any {
		return jsonLines(t, "estimate --model gpt2 --mesh dp=8 --batch 8 --seq 16", "--gpu", gpu)[0]["comm_seconds"]
	}
	const gradientBytes, latencies = 124e6 * 4, 76 * 100e-6
	require.InEpsilon(t, gradientBytes/10e9+latencies, comm(profile), 0.05)
	printed := invoke(t, "calibrate --gpu a100-80gb --nccl-log", log)
	require.Equal(t, comm(profile), comm(fileHolding(t, "printed.json", printed.stdout)))
}

func TestCalibrateNamesWhatItRefuses(t *testing.T) {
	for want, args := range map[string][]string{
		"empty.log: it holds no nccl-tests timings": {"--nccl-log", fileHolding(t, "empty.log", "hello")},
		"absent.log":        {"--nccl-log", "absent.log"},
		`"v100" is neither`: {"--gpu", "v100"},
		"--network":         {"--network", "fast"},
	} {
		o := invoke(t, "calibrate", args...)
		require.Equal(t, exitBadInput, o.status, o.stderr)
		require.Contains(t, o.stderr, want)
	}
}
