package lower

import (
	"cmp"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// putNamedFirst orders the buffers so that the key, the inputs, the states and the outputs begin the arena, whatever
// else the program holds and however it is scheduled. A job's roomier programs then find them at the same offsets.
func (m *memory) putNamedFirst() {
	var given, outputs, rest []*buffer
	for _, b := range m.buffers {
		switch {
		case b.Node.Op == ir.Output:
			outputs = append(outputs, b)
		case b.Node.Op.Class == ir.Leaf && b.Node.Op != ir.Const:
			given = append(given, b)
		default:
			rest = append(rest, b)
		}
	}
	slices.SortFunc(outputs, func(a, b *buffer) int { return cmp.Compare(a.Node.Name(), b.Node.Name()) })
	m.buffers = slices.Concat(given, outputs, rest)
}
