package nn

import (
	"fmt"
	"slices"
)

// RowsOf lists, in order, the sequences of the batch that a rank holds of Tokens, Targets and Positions. A process
// that reads only these gives them to Session.SetOn, in the shape of InputShape with fewer sequences in each micro-batch.
func (s Step) RowsOf(rank int) ([]int, error) {
	shape, err := s.InputShape()
	if err != nil {
		return nil, err
	}
	if rank < 0 || rank >= s.Mesh.Ranks() {
		return nil, fmt.Errorf("there is no rank %d among %d", rank, s.Mesh.Ranks())
	}
	coordinates := map[string]int{}
	for _, axis := range slices.Backward(s.Mesh) {
		coordinates[axis.Name], rank = rank%axis.Size, rank/axis.Size
	}
	first, count := 0, shape[1]
	for _, axis := range (placement{mesh: s.Mesh}).batch().Dims[0].Axes {
		count /= s.Mesh.Size(axis)
		first += coordinates[axis] * count
	}
	var rows []int
	for start := first; start < s.Batch; start += shape[1] {
		for row := range count {
			rows = append(rows, start+row)
		}
	}
	return rows, nil
}
