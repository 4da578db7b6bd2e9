package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"
)

const (
	processLimit = 10 * time.Minute
	quotedLines  = 5 // of a failed process's standard error
)

// cacheVariables say where Lockstep, torch.compile, Triton and the CUDA driver keep what they compiled.
var cacheVariables = []string{"XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"}

// A transcript is a process's standard output, timed from outside so that no figure rests on its own clock.
type transcript struct {
	start    time.Time
	text     []byte
	arrivals []float64 // of each line, in seconds from start
}

func (t *transcript) Write(data []byte) (int, error) {
	for range bytes.Count(data, []byte("\n")) {
		t.arrivals = append(t.arrivals, time.Since(t.start).Seconds())
	}
	t.text = append(t.text, data...)
	return len(data), nil
}

// decodeLast reads the last line as JSON; libraries may print warnings before it.
func (t *transcript) decodeLast(into any) error {
	text := bytes.TrimSpace(t.text)
	line := text[bytes.LastIndexByte(text, '\n')+1:]
	if err := json.Unmarshal(line, into); err != nil {
		return fmt.Errorf("cannot read the result %.100q: %w", line, err)
	}
	return nil
}

type finished struct {
	transcript
	seconds       float64
	residentBytes float64 // at its peak; 0 where the system does not tell
}

// runCold runs a program to its end with empty caches.
func runCold(ctx context.Context, program string, args ...string) (*finished, error) {
	cache, err := os.MkdirTemp("", "lockstep-bench")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(cache)
	ctx, cancel := context.WithTimeoutCause(ctx, processLimit, fmt.Errorf("not finished after %v", processLimit))
	defer cancel()

	var done finished
	var stderr strings.Builder
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Stdout, cmd.Stderr, cmd.Env = &done.transcript, &stderr, os.Environ()
	cmd.WaitDelay = time.Minute // torch.compile's workers hold the pipes for a while after it exits
	for _, name := range cacheVariables {
		cmd.Env = append(cmd.Env, name+"="+cache)
	}
	done.start = time.Now()
	if err := cmd.Run(); err != nil {
		return nil, fmt.Errorf("%s: %w%s", cmd, cmp.Or(context.Cause(ctx), err), quote(stderr.String()))
	}
	done.seconds, done.residentBytes = time.Since(done.start).Seconds(), peakResident(cmd.ProcessState)
	return &done, nil
}

func quote(stderr string) string {
	lines := strings.FieldsFunc(stderr, func(r rune) bool { return r == '\n' })
	var quoted strings.Builder
	for _, line := range lines[max(0, len(lines)-quotedLines):] {
		quoted.WriteString("\n    " + line)
	}
	return quoted.String()
}

func (b bench) runLockstep(ctx context.Context, arguments string) (*finished, error) {
	return runCold(ctx, b.lockstep, strings.Fields(arguments)...)
}
