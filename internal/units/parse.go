// Package units parses and formats sizes, rates, times and counts as people write them.
package units

import (
	"fmt"
	"math"
	"regexp"
	"strings"

	"github.com/dustin/go-humanize"
)

// Commas are left out on purpose: "1,5GB" means different things to different people.
const numberPattern = `(\d+\.?\d*|\.\d+)`

var (
	sizePattern = regexp.MustCompile(`^` + numberPattern + `\s*(?i:([kmgtpe]i?)?(?:b|bytes?)?)$`)
	ratePattern = regexp.MustCompile(`^` + numberPattern + `\s*(?i:([kmgtp]i?)?(b|bits?|bytes?)(?:\s*/\s*s(?:ec)?|ps))$`)
	barePattern = regexp.MustCompile(`^` + numberPattern + `$`)
)

// ParseBytes parses a positive size such as "70GiB", "1.5 gb" or "512M", in any case. G and GB are
// powers of 1000, Gi and GiB powers of 1024, and a bare number is bytes.
func ParseBytes(text string) (int64, error) {
	parts := sizePattern.FindStringSubmatch(strings.TrimSpace(text))
	if parts == nil {
		return 0, fmt.Errorf("%q is not a size: write a positive number and a unit, such as 70GiB, 1.5GB or 512MiB", text)
	}
	size, err := humanize.ParseBytes(parts[1] + parts[2])
	if err != nil || size > math.MaxInt64 {
		return 0, fmt.Errorf("the size %q is too large", text)
	}
	if size == 0 {
		return 0, fmt.Errorf("the size %q must be positive, at least one byte", text)
	}
	return int64(size), nil
}

// ParseBandwidth parses a positive rate into bytes per second. A lower-case b is bits and an
// upper-case B bytes, so "400Gb/s", "400Gbps", "400gbit/s" and "50GB/s" are the same.
func ParseBandwidth(text string) (bytesPerSecond float64, err error) {
	trimmed := strings.TrimSpace(text)
	if barePattern.MatchString(trimmed) {
		return 0, fmt.Errorf("the bandwidth %q needs a unit: write %sGb/s for gigabits or %[2]sGB/s for gigabytes", text, trimmed)
	}
	parts := ratePattern.FindStringSubmatch(trimmed)
	if parts == nil {
		return 0, fmt.Errorf("%q is not a bandwidth: write a positive number and a unit, such as 400Gb/s (bits) or 50GB/s (bytes)", text)
	}
	number, prefix, unit := parts[1], parts[2], parts[3]
	amount, err := humanize.ParseBytes(number + prefix)
	if err != nil {
		return 0, fmt.Errorf("the bandwidth %q is too large", text)
	}
	if amount == 0 {
		return 0, fmt.Errorf("the bandwidth %q must be positive", text)
	}
	if unit == "b" || strings.HasPrefix(strings.ToLower(unit), "bit") {
		return float64(amount) / 8, nil
	}
	return float64(amount), nil
}
