package check

import (
	"fmt"
	"math"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/fault"
	"github.com/lockstep-ml/lockstep/internal/ir"
)

// A collective is inserted where its result is first needed, so ranks that branch can come to two of them
// in different orders. If the sizes agree, they would combine one tensor with another.

// checkSubjects refuses inserted collectives that meet although they are for different tensors.
func checkSubjects(job *ir.Job) error {
	unlike := job.UnlikeAxes()
	var groups []ir.Axes
	for _, g := range job.Programs {
		for _, n := range g.Nodes {
			axes := n.Collective().Group.Axes
			if n.Effect && g.Subjects[n].Value != nil && len(axes.Intersect(unlike)) > 0 &&
				!slices.ContainsFunc(groups, func(known ir.Axes) bool { return slices.Equal(known, axes) }) {
				groups = append(groups, axes)
			}
		}
	}
	names := naming{classes: map[likeness][]*ir.Node{}, programs: map[*ir.Graph]*namedProgram{}}
	for _, axes := range groups {
		compared := map[[2]int]bool{}
		for rank := range job.Mesh.Ranks() {
			first := axes.WithCoord(rank, 0)
			if pair := [2]int{job.ProgramOf(first), job.ProgramOf(rank)}; pair[0] != pair[1] && !compared[pair] {
				compared[pair] = true
				if r := names.compare(job, axes, first, rank); r != nil {
					return r
				}
			}
		}
	}
	return nil
}

// compare allows tensors that only one of the ranks computes: those are its own way to make its share.
func (names naming) compare(job *ir.Job, axes ir.Axes, rank, other int) *fault.Report {
	g, h := job.Programs[job.ProgramOf(rank)], job.Programs[job.ProgramOf(other)]
	ours, theirs := collectivesOver(g, axes), collectivesOver(h, axes)
	if len(ours) != len(theirs) || !slices.Equal(g.Repeats, h.Repeats) {
		return nil
	}
	for i, n := range ours {
		x, y := g.Subjects[n], h.Subjects[theirs[i]]
		if x.Value == nil || y.Value == nil {
			continue
		}
		p, q := names.of(g), names.of(h)
		a, b := p.subject(x), q.subject(y)
		if a != b && q.has[a.tensor] && p.has[b.tensor] {
			side := func(rank int, n *ir.Node, g *ir.Graph) string {
				what := describeSubject(g, g.Subjects[n])
				return located(fmt.Sprintf("rank %d: %s on %s of %s, needed", rank, n.Op.Name, job.Mesh.AxesName(axes), what), n)
			}
			return fault.New(fault.Disagreement, []int{rank, other},
				fmt.Sprintf("ranks %d and %d need two tensors in different orders, and would combine one with the other", rank, other),
				side(rank, n, g), side(other, theirs[i], h), "reshard both before the ranks branch, or call the collectives by hand")
		}
	}
	return nil
}

func collectivesOver(g *ir.Graph, axes ir.Axes) (found []*ir.Node) {
	for _, n := range g.Nodes {
		if n.Op.Class == ir.Collective && slices.Equal(n.Collective().Group.Axes, axes) {
			found = append(found, n)
		}
	}
	return found
}

func describeSubject(g *ir.Graph, s ir.Subject) string {
	if of := g.Gradients[s.Value]; of != nil && !s.Gradient {
		s = ir.Subject{Value: of, Gradient: true}
	}
	text := located("the "+s.Node.Op.Name, s.Node)
	if name := s.Node.Name(); name != "" {
		text = fmt.Sprintf("%q", name)
	}
	if s.Gradient {
		return "the gradient of " + text
	}
	return text
}

// A tensor stands for the values, in any program, that are made in the same way from the same names.
type tensor struct {
	class  *ir.Node // the first node that was found to make it
	result int
}

// A name is a tensor, or with an order above 0 its gradient, however each rank computes that.
type name struct {
	tensor
	order int
}

// A likeness is what two nodes must share to be worth comparing in full.
type likeness struct {
	op       *ir.Op
	name     string
	number   uint64
	operands string
}

type naming struct {
	classes  map[likeness][]*ir.Node
	programs map[*ir.Graph]*namedProgram
}

type namedProgram struct {
	names []name // by value ID
	has   map[tensor]bool
}

func (p *namedProgram) subject(s ir.Subject) name {
	n := p.names[s.ID]
	if s.Gradient {
		n.order++
	}
	return n
}

func (names naming) of(g *ir.Graph) *namedProgram {
	if p := names.programs[g]; p != nil {
		return p
	}
	p := &namedProgram{make([]name, g.Values), map[tensor]bool{}}
	for _, n := range g.Nodes {
		key := likeness{op: n.Op, name: n.Name()}
		if len(n.Constant()) > 0 {
			key.number = math.Float64bits(n.Constant()[0])
		}
		for _, v := range n.In {
			operand := p.names[v.ID]
			key.operands += fmt.Sprintf("%p.%d.%d ", operand.class, operand.result, operand.order)
		}
		i := slices.IndexFunc(names.classes[key], n.SameWork)
		if i < 0 {
			i, names.classes[key] = len(names.classes[key]), append(names.classes[key], n)
		}
		for result, v := range n.Out {
			p.names[v.ID] = name{tensor: tensor{names.classes[key][i], result}}
			if of := g.Gradients[v]; of != nil && of.ID < v.ID {
				p.names[v.ID] = p.subject(ir.Subject{Value: of, Gradient: true})
			}
			p.has[p.names[v.ID].tensor] = true
		}
	}
	names.programs[g] = p
	return p
}
