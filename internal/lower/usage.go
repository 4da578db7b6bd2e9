package lower

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

func (r Resident) role(roles []Role) Role {
	if r.Value == nil {
		return Buffer
	}
	return roles[r.Value.ID]
}

// Split divides the arena by what it holds when it is fullest. g is the graph that was lowered.
func (p *Program) Split(g *ir.Graph) (split ByRole) {
	roles := Roles(g)
	for _, r := range p.Peak {
		split[r.role(roles)] += r.Bytes
	}
	split[Buffer] += p.ArenaBytes - split.Total()
	return split
}

// Usage is how much of a program's arena is in use as the step goes on.
type Usage struct {
	// Live is what is in use while each node runs, by ID, apart from Kept.
	Live []ByRole
	Kept []Kept
}

// Kept is what one run of a pipeline's section holds, until each of the readers has run as often.
type Kept struct {
	Maker   int
	Readers []int
	Bytes   ByRole
}

// Usage follows the memory of the graph that the program was lowered from.
func (p *Program) Usage(g *ir.Graph) (Usage, error) {
	streamOf := make([]int, len(g.Nodes))
	for _, n := range g.Nodes {
		streamOf[n.ID] = max(slices.Index(p.Streams, n.Stream), ComputeStream)
	}
	m, err := planMemory(g, streamOf)
	if err != nil {
		return Usage{}, err
	}
	roles, u := Roles(g), Usage{Live: make([]ByRole, len(g.Nodes)+2)}
	for _, b := range m.buffers {
		switch role := b.role(roles); {
		case b.permanent:
			u.Live[0][role] += b.Bytes
		case b.ring == nil:
			u.Live[b.first][role] += b.Bytes
			u.Live[b.last+1][role] -= b.Bytes
		default:
			kept := Kept{Maker: b.ring.sections[0], Readers: b.ring.sections[1:]}
			for _, member := range b.ring.members {
				kept.Bytes[member.role(roles)] += member.Bytes
			}
			u.Kept = append(u.Kept, kept)
		}
	}
	for i := 1; i < len(u.Live); i++ {
		for role, bytes := range u.Live[i-1] {
			u.Live[i][role] += bytes
		}
	}
	return u, nil
}
