package main

import (
	"fmt"
	"slices"
)

const (
	mebibyte = 1 << 20
	gibibyte = 1 << 30
)

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func inSeconds(seconds float64) string      { return fmt.Sprintf("%.2f s", seconds) }
func inMilliseconds(seconds float64) string { return fmt.Sprintf("%.2f ms", seconds*1e3) }
func ratio(above, below float64) string     { return fmt.Sprintf("%.2f×", above/below) }

func memory(bytes float64) string {
	switch {
	case bytes == 0:
		return "unknown"
	case bytes < gibibyte:
		return fmt.Sprintf("%.0f MiB", bytes/mebibyte)
	}
	return fmt.Sprintf("%.1f GiB", bytes/gibibyte)
}
