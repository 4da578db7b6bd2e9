//go:build unix

package main

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func standIns(t *testing.T) bench {
	folder, err := filepath.Abs("testdata")
	require.NoError(t, err)
	t.Setenv("PATH", folder+":"+os.Getenv("PATH"))
	return bench{lockstep: filepath.Join(folder, "lockstep"), python: filepath.Join(folder, "python"), progress: io.Discard}
}

// report returns what a run prints, with each run of white space as one space.
func report(t *testing.T, b bench, gpu bool, only string) (string, error) {
	var out strings.Builder
	err := b.run(t.Context(), &out, gpu, only)
	return strings.Join(strings.Fields(out.String()), " "), err
}

func TestOfflineWorkloadsRunBesideTheTracer(t *testing.T) {
	text, err := report(t, standIns(t), false, "")
	require.NoError(t, err)
	assert.Regexp(t, `trace-8b lockstep \S+ s 1.00× .* trace-8b torch 2.13 9.70 s \S+× 560 MiB`, text)
	assert.Regexp(t, `405b-16384-ranks estimate .* 405b-16384-ranks check`, text)
}

func TestGPUWorkloadsRunBesideTheirPeers(t *testing.T) {
	text, err := report(t, standIns(t), true, "")
	require.NoError(t, err)
	for _, want := range []string{
		`^Measured on Stand-in GPU, with`,
		`gpt2-32x1024 lockstep \S+ ms \S+× 3.0 GiB \S+ s gpt2-32x1024 torch.compile 64.90 ms \S+× 16.1 GiB 27.00 s`,
		`llama-3.2-1b-8x2048 torch.compile 255.20 ms .* llama-3.2-1b-8x2048 JAX 250.20 ms`,
		`gpt2-4x512 torch.compile, CUDA graphs 9.20 ms`,
		`qwen3-experts-4x4096 torch.compile 165.90 ms`,
		`gpt-oss-20b-layer-2x4096 torch.compile 31.50 ms`,
		`llama-1b-fp8-8x2048 torch.compile 219.80 ms .* llama-8b-lora-2x2048 torch.compile 253.10 ms`,
		`rehearse-70b on 500.00 ms 1.00× 2.0 GiB 400.00 ms rehearse-70b off 750.00 ms 1.50× 1.0 GiB 700.00 ms`,
	} {
		assert.Regexp(t, want, text)
	}
}

func TestARatioAboveOneMeansThatThePeerIsSlower(t *testing.T) {
	assert.Equal(t, row{"peer", "30.00 ms", "1.50×", "1.0 GiB", "9.00 s"},
		pace{0.03, gibibyte, 9}.row("peer", pace{stepSeconds: 0.02}))
}

func TestTheStepTimeLeavesOutTheWarmUpAndOutliers(t *testing.T) {
	assert.Equal(t, 2.5, steadyStep([]float64{100, 200, 300, 400, 500, 501, 503, 506, 900}))
}

func TestOnlyPicksOneWorkload(t *testing.T) {
	text, err := report(t, standIns(t), true, "gpt2-4x512")
	require.NoError(t, err)
	assert.Contains(t, text, "gpt2-4x512 lockstep")
	assert.NotRegexp(t, "32x1024|llama|rehearse", text)

	_, err = report(t, standIns(t), true, "gpt3")
	assert.ErrorContains(t, err, `no workload "gpt3" among gpt2-32x1024, `)
}

func TestAMissingPeerIsSkippedVisibly(t *testing.T) {
	b := standIns(t)
	t.Setenv("LACKS", "jax")
	text, err := report(t, b, true, "llama-3.2-1b-8x2048")
	require.NoError(t, err)
	assert.Regexp(t, "torch.compile 255.20 ms .* JAX skipped: set PYTHON to an interpreter that has jax and optax", text)

	b.python = filepath.Join(t.TempDir(), "python")
	text, err = report(t, b, false, "trace-8b")
	require.NoError(t, err)
	assert.Contains(t, text, "torch skipped")
}

func TestAFailureIsNamedAndTheOtherFiguresAreKept(t *testing.T) {
	for _, c := range []struct{ variable, value, cause, kept string }{
		{"REFUSE", "--batch 32", `(?s)^gpt2-32x1024: .*exit status 1.*out of memory$`, "gpt2-4x512 lockstep"},
		{"REFUSE", "--disable-pass", `(?s)^rehearse-8b: .*rehearse-70b: `, "rehearse-8b on"},
		{"STEPS", "3", "train printed 3 lines for 25 steps", "rehearse-8b off"},
		{"JAX_SAYS", "no device", `^llama-3.2-1b-8x2048: cannot read the result "no device"`, "torch.compile 255.20 ms"},
	} {
		t.Run(c.value, func(t *testing.T) {
			t.Setenv(c.variable, c.value)
			text, err := report(t, standIns(t), true, "")
			require.Error(t, err)
			assert.Regexp(t, c.cause, err.Error())
			assert.Contains(t, text, c.kept)
		})
	}
}

func TestAMissingProgramIsNamedAtOnce(t *testing.T) {
	_, err := report(t, bench{lockstep: filepath.Join(t.TempDir(), "absent")}, false, "")
	assert.ErrorContains(t, err, "-lockstep must name the built command")

	t.Setenv("PATH", t.TempDir())
	_, err = cards(t.Context())
	assert.ErrorContains(t, err, "needs an NVIDIA GPU")
}

func TestAnInterruptEndsTheProcess(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	go cancel()
	_, err := runCold(ctx, "sleep", "1000")
	assert.ErrorIs(t, err, context.Canceled)
}
