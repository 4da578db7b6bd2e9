package lockstep

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/captured"
	"github.com/lockstep-ml/lockstep/internal/fault"
	"github.com/lockstep-ml/lockstep/internal/textfile"
	"github.com/lockstep-ml/lockstep/internal/torchcost"
)

// A Capture is a PyTorch job as lockstep capture recorded it. It is checked and priced as written.
type Capture struct{ job *captured.Job }

// A Proof says how far the check of a Capture reaches.
type Proof struct {
	// Calls counts the collectives and transfers of all captured ranks.
	Calls int `json:"calls"`
	// Warnings tell of what works on some backends or sizes, and hangs on others.
	Warnings []string `json:"warnings,omitempty"`
	// NotProved lists, in sentences, what the check could not see.
	NotProved []string `json:"not_proved,omitempty"`
}

// IsCapture reports whether a path names a plain file that begins as a capture does.
func IsCapture(path string) bool {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return false
	}
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer func() { _ = file.Close() }()
	head, _ := io.ReadAll(io.LimitReader(file, 128)) // That is enough for the first line in any encoding.
	text, _ := textfile.Decode(head)
	return strings.HasPrefix(strings.TrimSpace(string(text)), captured.Magic)
}

// LoadCapture reads a capture file.
func LoadCapture(path string) (*Capture, error) {
	text, err := textfile.Read(path, captured.MaxFileBytes)
	if err != nil {
		return nil, err
	}
	c, err := ParseCapture(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return c, nil
}

// ParseCapture reads a capture file's content.
func ParseCapture(text []byte) (*Capture, error) {
	job, err := captured.Parse(text)
	if err != nil {
		return nil, err
	}
	return &Capture{job}, nil
}

// Command is the script and its arguments.
func (c *Capture) Command() []string { return c.job.Command }

// World is the job's number of ranks.
func (c *Capture) World() int { return c.job.World }

// Ranks are those that were captured, ascending.
func (c *Capture) Ranks() []int { return c.job.Numbers() }

// Steps counts the captured steps.
func (c *Capture) Steps() int { return c.job.Steps() }

// Fingerprint identifies all that was recorded.
func (c *Capture) Fingerprint() string { return c.job.Fingerprint }

// Failure gives the script's own traceback if it failed, or the place where it stood if it hung.
func (c *Capture) Failure() error { return c.job.Failure() }

// Check looks for a disagreement, a deadlock or a race in every captured step. A refusal is a *CheckError.
func (c *Capture) Check() (Proof, error) {
	proof, err := c.job.Check()
	return Proof{Calls: proof.Calls, Warnings: proof.Warnings, NotProved: proof.NotProved}, asCheckError(err)
}

func asCheckError(err error) error {
	if report, ok := errors.AsType[*fault.Report](err); ok {
		return &CheckError{Ranks: report.Ranks, Report: report.Error()}
	}
	return err
}

// Estimate checks the job, and simulates its last whole step. A memory limit of 0 is the GPU's memory.
func (c *Capture) Estimate(h Hardware, memoryLimit int64) (*CaptureEstimate, error) {
	profile, target, err := h.resolve()
	if err != nil {
		return nil, err
	}
	sim, err := c.job.Simulate(target)
	if err != nil {
		return nil, asCheckError(err)
	}
	e := newCaptureEstimate(c, sim, target)
	e.Fits = e.Fits && e.PeakMemoryBytes <= cmp.Or(memoryLimit, e.PeakMemoryBytes)
	e.Assumes = slices.Concat(profile.Assumptions(c.World() > 1), []string{torchcost.Assumption(target.GPU)}, sim.Assumes)
	return e, nil
}
