package units

import (
	"strconv"

	"github.com/dustin/go-humanize"
)

// Amount formats days or money with three digits: "0.25", "41.7", "1,200,000".
func Amount(x float64) string {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(x, 'g', 3, 64), 64)
	return humanize.Commaf(rounded)
}
