package host

import "slices"

// A choice is one of a token's. Its row is -1 if it has none.
type choice struct {
	token, row int
	weight     float64
}

// choicesOf lists a launch's choices token by token. Its fourth operand, if it has one, is their weights.
func choicesOf(l *launch, w *workspace, rows int) []choice {
	places, weights := readAll[int64](w, l.in[0]), slices.Repeat([]float64{1}, l.in[0].elements)
	if len(l.in) == 4 {
		weights = readAll[float64](w, l.in[3])
	}
	choices := make([]choice, len(places))
	for i, place := range places {
		choices[i] = choice{i / l.in[0].size(1), -1, weights[i]}
		if place >= 0 && place < int64(rows) {
			choices[i].row = int(place)
		}
	}
	return choices
}

// read fills row with the choice's own, or with zeros.
func (c choice) read(row []float64, rows tensor) {
	if c.row < 0 {
		clear(row)
	} else {
		readRow(row, rows, c.row)
	}
}

func dispatch(l *launch, w *workspace) {
	out := l.out[0]
	row := take[float64](w, out.size(1))
	clear(out.data)
	for _, c := range choicesOf(l, w, out.size(0)) {
		if c.row < 0 {
			continue
		}
		readRow(row, l.in[2], c.token)
		for i := range row {
			row[i] *= c.weight
		}
		writeRow(out, c.row, row)
	}
}

func combineRows(l *launch, w *workspace) {
	rows := l.in[2]
	row, sum := take[float64](w, rows.size(1)), take[float64](w, rows.size(1))
	for own := range slices.Chunk(choicesOf(l, w, rows.size(0)), l.in[0].size(1)) {
		clear(sum)
		for _, c := range own {
			c.read(row, rows)
			for i, x := range row {
				sum[i] += c.weight * x
			}
		}
		writeRow(l.out[0], own[0].token, sum)
	}
}

func choiceDots(l *launch, w *workspace) {
	rows := l.in[1]
	row, token, dots := take[float64](w, rows.size(1)), take[float64](w, rows.size(1)), take[float64](w, l.out[0].elements)
	for j, c := range choicesOf(l, w, rows.size(0)) {
		if c.row < 0 {
			continue
		}
		readRow(row, rows, c.row)
		readRow(token, l.in[2], c.token)
		for i, x := range row {
			dots[j] += x * token[i]
		}
	}
	writeRow(l.out[0], 0, dots)
}
