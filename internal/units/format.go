package units

import (
	"fmt"
	"math"
	"strconv"

	"github.com/dustin/go-humanize"
)

// Bytes formats a size in binary units with three digits: "11.2 GiB", "512 B".
func Bytes(size int64) string {
	sign, magnitude := "", uint64(size)
	if size < 0 {
		sign, magnitude = "-", -magnitude
	}
	if magnitude < humanize.KiByte {
		return fmt.Sprintf("%d B", size)
	}
	return sign + humanize.IBytesN(magnitude, 3)
}

// Seconds formats a duration: "12.3 ms", "4.10 s", "3 min 20 s", "2 h 05 min", "12 d 03 h".
func Seconds(seconds float64) string {
	switch {
	case seconds == 0 || !finite(seconds):
		return fmt.Sprintf("%g s", seconds)
	case seconds < 0:
		return "-" + Seconds(-seconds)
	case seconds < 59.95:
		return scaled(seconds*1e9, "ns", "µs", "ms", "s")
	}
	// Rounding comes before the choice of unit, so that no field reads 60.
	if whole := math.Round(seconds); whole < 60*60 {
		return twoFields(whole, 60, "min", "s")
	}
	if minutes := math.Round(seconds / 60); minutes < 48*60 {
		return twoFields(minutes, 60, "h", "min")
	}
	return twoFields(math.Round(seconds/3600), 24, "d", "h")
}

// Count formats a number of things with three digits: "8.03 B", "124 M", "52.1 k", "259".
func Count(count float64) string {
	switch {
	case count < 0:
		return "-" + Count(-count)
	case !finite(count) || count < 999.5:
		return strconv.FormatFloat(count, 'g', 3, 64)
	}
	return scaled(count/1000, "k", "M", "B", "T")
}

func finite(value float64) bool {
	return !math.IsNaN(value) && !math.IsInf(value, 0)
}

// scaled writes value, given in the first unit, with three digits. Each unit is 1000 of the last.
func scaled(value float64, units ...string) string {
	for value >= 999.5 && len(units) > 1 {
		value, units = value/1000, units[1:]
	}
	decimals := 0
	if value < 9.995 {
		decimals = 2
	} else if value < 99.95 {
		decimals = 1
	}
	return fmt.Sprintf("%.*f %s", decimals, value, units[0])
}

func twoFields(minors, minorsPerMajor float64, major, minor string) string {
	return fmt.Sprintf("%.0f %s %02.0f %s", math.Floor(minors/minorsPerMajor), major, math.Mod(minors, minorsPerMajor), minor)
}
