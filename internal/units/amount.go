package units

import (
	"math"
	"strconv"

	"github.com/dustin/go-humanize"
)

// Amount formats days or money with three digits, or all of those before the point: "0.25", "41.7", "1,204,500".
func Amount(x float64) string {
	if x >= 100 {
		return humanize.Commaf(math.Round(x))
	}
	return strconv.FormatFloat(x, 'g', 3, 64)
}
