package host

import (
	"math"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

func norm(l *launch, w *workspace) {
	width := l.in[1].elements
	row, gain, bias := take[float64](w, width), readAll[float64](w, l.in[1]), take[float64](w, width)
	if len(l.in) == 3 {
		readRow(bias, l.in[2], 0)
	}
	for i := range l.in[0].elements / width {
		readRow(row, l.in[0], i)
		normalize(row, l.Norm())
		for j, x := range row {
			row[j] = x*gain[j] + bias[j]
		}
		writeRow(l.out[0], i, row)
	}
	scaleOfNorm(l, w)
}

func scaleOfNorm(l *launch, w *workspace) {
	if format := l.Norm().ScaleFor; format != 0 {
		writeScale(l.out[len(l.out)-1], ir.LeastScale, l.out[:1], format, w)
	}
}

// normGrad uses that, for the normalized row n and its gradient g, dx is scale × (g - n × mean(g × n)),
// less its mean if Centered.
func normGrad(l *launch, w *workspace) {
	width := l.in[1].elements
	vector := func() []float64 { return take[float64](w, width) }
	gain, row, g, addend, dGain, dBias := readAll[float64](w, l.in[1]), vector(), vector(), vector(), vector(), vector()
	totals := vector()
	for i := range l.in[0].elements / width {
		readRow(row, l.in[0], i)
		readRow(g, l.in[2], i)
		if l.Epilogue().Has(ir.AddTensor) {
			readRow(addend, l.in[3], i)
		}
		scale := normalize(row, l.Norm())
		for j, dy := range g {
			dGain[j] += dy * row[j]
			dBias[j] += dy
			g[j] = dy * gain[j]
		}
		along := dot(g, row) / float64(width)
		if l.Norm().Centered {
			center(g)
		}
		for j, n := range row {
			row[j] = scale*(g[j]-n*along) + addend[j]
			totals[j] += row[j]
		}
		writeRow(l.out[0], i, row)
	}
	for i, sum := range [][]float64{dGain, dBias, totals}[:l.Attrs.(ir.NormGradAttrs).ColumnSums()] {
		writeRow(l.out[1+i], 0, sum)
	}
	scaleOfNorm(l, w)
}

// normalize brings a row to unit mean square, and returns the factor that did it.
func normalize(row []float64, a ir.NormAttrs) float64 {
	if a.Centered {
		center(row)
	}
	scale := 1 / math.Sqrt(dot(row, row)/float64(len(row))+a.Eps)
	for j := range row {
		row[j] *= scale
	}
	return scale
}

func center(row []float64) {
	mean := foldRun(ir.Sum, 0, row) / float64(len(row))
	for j := range row {
		row[j] -= mean
	}
}
