package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
)

const tinyJob = " --model testdata/one-layer.json --mesh fsdp=2,tp=2 --batch 8 --seq 16"

type outcome struct {
	status         int
	stdout, stderr string
}

// invoke runs a command line, and then arguments that may hold spaces.
func invoke(t *testing.T, line string, more ...string) outcome {
	var stdout, stderr strings.Builder
	status := run(t.Context(), append(strings.Fields(line), more...), &stdout, &stderr)
	require.NotContains(t, stderr.String(), "internal error", line)
	return outcome{status, stdout.String(), stderr.String()}
}

// jsonLines runs a command with --json, and gives the objects that it prints.
func jsonLines(t *testing.T, line string, more ...string) (objects []map[string]any) {
	t.Helper()
	o := invoke(t, line, slices.Concat(more, []string{"--json"})...)
	require.Zero(t, o.status, o.stderr)
	for text := range strings.Lines(o.stdout) {
		var object map[string]any
		require.NoError(t, json.Unmarshal([]byte(text), &object))
		objects = append(objects, object)
	}
	return objects
}

func fileHolding(t *testing.T, name, content string) string {
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func TestEstimateGivesEveryKey(t *testing.T) {
	for flags, fits := range map[string]bool{"": true, " --memory-limit 1KiB": false} {
		e := jsonLines(t, "estimate"+tinyJob+flags)[0]
		require.Equal(t, fits, e["fits"])
		for _, key := range strings.Fields("parameters step_seconds tokens_per_second mfu comm_seconds exposed_comm_seconds peak_memory_bytes") {
			require.Positive(t, e[key], key)
		}
		require.InEpsilon(t, 8*16/e["step_seconds"].(float64), e["tokens_per_second"], 1e-9)
		require.LessOrEqual(t, e["exposed_comm_seconds"], e["comm_seconds"])
		require.NotEmpty(t, e["collectives"])
		for _, c := range e["collectives"].([]any) {
			c := c.(map[string]any)
			require.Contains(t, []any{"all_reduce", "all_gather", "reduce_scatter"}, c["op"])
			require.Regexp(t, "fsdp|tp", c["axis"])
			require.Positive(t, c["count"])
			require.Positive(t, c["bytes"])
		}
	}
	require.Regexp(t, `(?s)Step .*Peak memory.*Most exposed.*nn/\w+\.go:\d+.*exists because.*shows because`, invoke(t, "estimate"+tinyJob).stdout)
}

func TestASummedGradientIsReducedInTheBackwardPass(t *testing.T) {
	printed := invoke(t, "estimate --model tiny --mesh fsdp=2 --zero 1 --batch 8 --micro-batch 2 --seq 16").stdout
	require.Contains(t, printed, "reduce_scatter on fsdp, backward")
	require.NotContains(t, printed, "reduce_scatter on fsdp, forward")
}

func TestEveryCommandAndSavedGraphHasTheJobsFingerprint(t *testing.T) {
	const job = tinyJob + " --micro-batch 1"
	want := jsonLines(t, "estimate"+job)[0]
	require.Equal(t, want["fingerprint"], jsonLines(t, "check"+job+" --mesh tp=2,dp=1,fsdp=2")[0]["fingerprint"])
	require.NotEqual(t, want["fingerprint"], jsonLines(t, "check"+job+" --disable-pass overlap")[0]["fingerprint"])
	path := filepath.Join(t.TempDir(), "job.graph")
	for _, pass := range append(lockstep.Passes(), "") {
		traced := invoke(t, "trace"+job, "--after", pass, "-o", path)
		require.Zero(t, traced.status, traced.stderr)
		require.Empty(t, traced.stdout)
		require.Contains(t, traced.stderr, want["fingerprint"])
		saved := jsonLines(t, "estimate", path)[0]
		for _, key := range []string{"fingerprint", "step_seconds", "peak_memory_bytes", "collectives"} {
			require.Equal(t, want[key], saved[key], "%s after %q", key, pass)
		}
	}
	require.Contains(t, invoke(t, "check", path).stdout, want["fingerprint"])
}

func TestNotesInAGraphFileSteerNothing(t *testing.T) {
	traced := invoke(t, "trace"+tinyJob).stdout
	bare := regexp.MustCompile(` (why|at) "[^"]*"`).ReplaceAllString(traced, "")
	require.Contains(t, traced, " why ")
	require.Equal(t, jsonLines(t, "check"+tinyJob)[0]["fingerprint"], jsonLines(t, "check", fileHolding(t, "bare.graph", bare))[0]["fingerprint"])
}

func TestARefusalExitsWithOne(t *testing.T) {
	path := fileHolding(t, "odd.graph", `lockstep graph 1
		mesh r=3
		program 0,2
			barrier group=r
		end
		program 1
		end`)
	for _, command := range []string{"check", "estimate", "trace"} {
		o := invoke(t, command, path)
		require.Equal(t, exitFailed, o.status)
		require.Regexp(t, `(?s)rank 1.*odd\.graph:4`, o.stderr)
	}
	o := invoke(t, "check --json", path)
	require.Equal(t, exitFailed, o.status)
	require.Contains(t, o.stdout, `"ranks_at_fault":[1]`)

	o = invoke(t, "check"+tinyJob+" --memory-limit 1KiB")
	require.Equal(t, exitFailed, o.status)
	require.Contains(t, o.stderr, "Live at the peak")
}

func TestFlagsWithNoEffectAreNamed(t *testing.T) {
	o := invoke(t, "estimate"+tinyJob+" --zero 1 --schedule gpipe --interleave 1")
	require.Zero(t, o.status)
	require.Equal(t, "warning: --schedule has no effect on a mesh without pp\n", o.stderr)
}

func TestDoubtfulFlagsAreWarnedOf(t *testing.T) {
	for _, command := range []string{"check", "plan --gpus 1"} {
		o := invoke(t, command+" --model testdata/one-layer.json --batch 1 --seq 4096 --mesh dp=2 --mesh tp=1 --disable-pass fuse --disable-pass bucket")
		require.Zero(t, o.status, o.stderr)
		require.Contains(t, o.stderr, `warning: --mesh is given 2 times, and only the last counts: "tp=1"`)
		require.Contains(t, o.stderr, "warning: --seq 4096 is past the model's context")
		require.NotContains(t, o.stderr, "--disable-pass")
	}
}

func TestSizesPastALimitAreRefusedByTheFlagsName(t *testing.T) {
	for flags, want := range map[string]string{
		"--batch 4294967296 --seq 16":                    "--batch 4294967296 is past the limit",
		"--batch 16777216 --seq 64 --model llama-3.1-8b": "by vocab_size (128256) are past the limit",
		"--batch 1 --seq 16777217":                       "--seq 16777217 is past the limit",
		"--batch 1073741824 --seq 16":                    "give a smaller --micro-batch",
		"--batch 1 --seq 16777216 --attention unfused":   "--batch 1 --seq 16777216: ",
		"--batch 8 --seq 8 --mesh dp=2 --micro-batch 3":  "--micro-batch 3 --mesh dp=2: ",
	} {
		o := invoke(t, "estimate --model testdata/one-layer.json "+flags)
		require.Equal(t, exitBadInput, o.status, flags)
		require.Contains(t, o.stderr, want)
		require.NotContains(t, o.stderr, ".go:")
	}
}

func TestLimitsCountWhatARankHolds(t *testing.T) {
	config := fileHolding(t, "config.json", `{"model_type": "llama", "vocab_size": 151936, "hidden_size": 128, "intermediate_size": 128,
		"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 8192}`)
	// The logits have more than 2^44 elements over all ranks.
	require.Equal(t, true, jsonLines(t, "estimate --mesh dp=2048,fsdp=8 --batch 16384 --seq 8192", "--model", config)[0]["fits"])
}

func TestOneStageOfAPipelineIsCalledAPart(t *testing.T) {
	require.Contains(t, invoke(t, "trace --model tiny --mesh pp=2 --batch 2 --seq 8 --rank 1").stderr, "one of the job's 2 programs")
	require.NotContains(t, invoke(t, "trace"+tinyJob+" --rank 1").stderr, "one of")
}

func TestBadInputExitsWithTwo(t *testing.T) {
	for flags, want := range map[string]string{
		"--model llama":                         "preset",
		"--mesh tp":                             "name=size",
		"--mesh tp=0":                           "tp",
		"--mesh tp=2,tp=2":                      "tp",
		"--mesh data=2":                         "the axes are",
		"--mesh tp=3":                           "heads",
		"--mesh dp=3":                           "does not divide",
		"--mesh dp=2097152 --batch 2097152":     "limit",
		"--mesh dp=4294967296,tp=4294967296":    "limit",
		"--batch 1000000000000":                 "limit",
		"--seq 1000000000000":                   "limit",
		"--batch 4294967296 --seq 4294967296":   "limit",
		"--batch 2000000000 --micro-batch 1":    "micro-batch",
		"--batch 0":                             "--batch",
		"--micro-batch 3":                       "micro-batch",
		"--mesh pp=4":                           "too few for pp=4",
		"--schedule fast":                       "1f1b, gpipe, zero-bubble",
		"--interleave 0":                        "--interleave",
		"--zero 0":                              "--zero",
		"--dtype f16":                           "bf16, f32",
		"--recompute some":                      "selective",
		"--memory-limit lots":                   "--memory-limit",
		"--memory-limit 0":                      "--memory-limit",
		"--network -1Gb/s":                      "--network",
		"--gpu v100":                            "h100-80gb",
		"--gpus-per-node 0":                     "--gpus-per-node",
		"--disable-pass all":                    "the passes are",
		"--disable-pass fuse --force-pass fuse": "both",
		"--sequence-parallel false":             "--sequence-parallel=false",
		"--capacity-factor 1":                   "the model has none",
		"--colour":                              "unknown flag",
		"job.graph":                             "does not apply to a graph file",
		"--after parsing":                       "the passes are",
		"--rank 4":                              "no rank 4",
	} {
		o := invoke(t, "trace"+tinyJob+" "+flags)
		require.Equal(t, exitBadInput, o.status, "%s: %s", flags, o.stderr)
		require.Contains(t, o.stderr, want, flags)
		require.Empty(t, o.stdout, flags)
	}
	for want, args := range map[string][]string{
		"--model is needed": nil,
		"absent.graph":      {"absent.graph"},
		"bad.graph:2:6":     {fileHolding(t, "bad.graph", "lockstep graph 1\n%x = frobnicate\n")},
		`no pass "magic"`:   {fileHolding(t, "late.graph", "lockstep graph 1\nafter magic\n")},
		"hidden_size":       {"--batch=1", "--seq=1", "--model", fileHolding(t, "config.json", `{"model_type": "llama"}`)},
	} {
		o := invoke(t, "check", args...)
		require.Equal(t, exitBadInput, o.status, o.stderr)
		require.Contains(t, o.stderr, want)
	}
}
