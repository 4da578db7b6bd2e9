package ir

import (
	"errors"
	"fmt"
	"slices"
)

// MaxPrograms bounds the distinct programs of one job.
const MaxPrograms = 4096

// A Job is the programs of all the ranks of a mesh.
type Job struct {
	Mesh     Mesh
	Programs []*Graph
	// Assignment gives each rank's index in Programs. It is nil when there is one program.
	Assignment []int32
	// After names the last pass that has been applied; it is empty for a job as traced.
	After string
	// Traced is the job that a user's calls of the passes began from, or nil. Only it knows the Subjects.
	Traced *Job
	// Comment, if set, gives what the text form writes after a node, for people alone.
	Comment func(*Node) string
	// Routing is nil unless the job was traced with a Room.
	Routing *Routing
}

// NewJob gathers programs into a job, and marks the collectives that must be effects in it.
func NewJob(mesh Mesh, programs []*Graph, assignment []int32) *Job {
	if len(programs) == 1 {
		return &Job{Mesh: mesh, Programs: programs}
	}
	j := &Job{Mesh: mesh, Programs: programs, Assignment: assignment}
	unlike := j.UnlikeAxes()
	for _, g := range programs {
		for _, n := range g.Nodes {
			n.Effect = n.impliedEffect(unlike)
		}
	}
	return j
}

// UnlikeAxes are the axes along which ranks may be at different places in their communication: those
// that programs differ on, or all if some call names a rank. Along the rest, ranks mirror one another,
// so a pass that moves a collective there moves it alike for all its members.
func (j *Job) UnlikeAxes() (unlike Axes) {
	if len(j.Programs) == 1 {
		return nil
	}
	absolute := func(p Peer) bool { return !p.Relative() }
	for _, g := range j.Programs {
		for _, n := range g.Nodes {
			if a := n.Transfer(); n.Collective().Group.Listed() || slices.ContainsFunc(a.To, absolute) || slices.ContainsFunc(a.From, absolute) {
				return j.Mesh.All()
			}
		}
	}
	for i := range j.Mesh {
		axis := Axes{j.Mesh.AxisPart(i)}
		for rank, program := range j.Assignment {
			if program != j.Assignment[axis.WithCoord(rank, 0)] {
				unlike = unlike.Union(axis)
				break
			}
		}
	}
	return unlike
}

// impliedEffect reports whether the node is communication whose peers may run other code, given the
// axes along which ranks differ.
func (n *Node) impliedEffect(unlike Axes) bool {
	return n.Op.Class == Collective &&
		(n.Transfers() || n.Op == Barrier || n.Collective().Group.Listed() || len(n.Collective().Group.Axes.Intersect(unlike)) > 0)
}

// ProgramOf is the index in Programs of the one that a rank runs.
func (j *Job) ProgramOf(rank int) int {
	if j.Assignment == nil {
		return 0
	}
	return int(j.Assignment[rank])
}

// Ranks lists, for each program, the ranks that run it, ascending.
func (j *Job) Ranks() [][]int {
	ranks := make([][]int, len(j.Programs))
	for rank := range j.Mesh.Ranks() {
		p := j.ProgramOf(rank)
		ranks[p] = append(ranks[p], rank)
	}
	return ranks
}

// A sharedTrace is what the builders of one job have in common.
type sharedTrace struct {
	cutting *cutting
	routing *Routing
	agreed  map[*Node]bool // the sums that the stages that share a state have made together
}

// Trace runs a function once for each class of ranks that it can tell apart through
// Builder.Position, and keeps the distinct programs.
func Trace(mesh Mesh, f func(*Builder)) (*Job, error) {
	return trace(mesh, &sharedTrace{agreed: map[*Node]bool{}}, f)
}

func trace(mesh Mesh, shared *sharedTrace, f func(*Builder)) (*Job, error) {
	if err := mesh.Validate(); err != nil {
		return nil, err
	}
	var programs []*Graph
	var manual Axes
	assignment := slices.Repeat([]int32{-1}, mesh.Ranks())
	for rank := range assignment {
		if assignment[rank] >= 0 {
			continue
		}
		b := NewBuilder(mesh)
		b.rank, b.shared = rank, shared
		if err := Catch(func() { f(b) }); err != nil {
			if len(b.manual) > 0 {
				err = fmt.Errorf("rank %d: %w", rank, err)
			}
			return nil, err
		}
		g := b.Finish()
		index := slices.IndexFunc(programs, g.equal)
		if index < 0 {
			if index, programs = len(programs), append(programs, g); index == MaxPrograms {
				return nil, fmt.Errorf("the ranks trace more than the limit of %d distinct programs", MaxPrograms)
			}
		}
		manual = manual.Union(b.manual)
		unasked := mesh.All().Minus(b.manual)
		for coord := range unasked.Size() {
			assignment[unasked.WithCoord(rank, coord)] = int32(index)
		}
	}
	if err := replicasAgree(programs, manual, shared.agreed); err != nil {
		return nil, err
	}
	return NewJob(mesh, programs, assignment), nil
}

// Position is the coordinate, on the axes, of the rank being traced. Ranks that differ there are
// traced apart.
func (b *Builder) Position(axes Axes) int {
	b.manual = b.manual.Union(axes)
	return axes.Coord(b.rank)
}

func (g *Graph) equal(h *Graph) bool {
	return slices.Equal(g.Repeats, h.Repeats) && slices.EqualFunc(g.Nodes, h.Nodes, func(n, m *Node) bool {
		return n.Context == m.Context && n.SameWork(m) &&
			slices.EqualFunc(n.In, m.In, func(v, w *Value) bool { return v.ID == w.ID })
	}) && g.Pipeline.equal(h.Pipeline)
}

// replicasAgree refuses state that is replicated over the axes that the trace branched on, but
// that different branches update differently: the replicas would drift apart in silence.
func replicasAgree(programs []*Graph, branched Axes, agreed map[*Node]bool) error {
	if len(programs) == 1 {
		return nil
	}
	first := map[string]*Node{}
	for _, g := range programs {
		same := map[[2]*Node]bool{}
		for _, n := range g.Nodes {
			if n.Op != Update || len(n.In[0].Type.Spread().Intersect(branched)) > 0 {
				continue
			}
			name := n.Name()
			if other := first[name]; other == nil {
				first[name] = n
			} else if !sameOrigin(other, n, same, agreed) {
				return &Error{Pos: n.Pos, Message: fmt.Sprintf("update %q: the state is replicated over %s, but ranks there "+
					"compute its new value differently; reduce the value, or declare the state per-rank",
					name, g.Mesh.AxesName(branched))}
			}
		}
	}
	return nil
}

// sameOrigin reports whether two programs compute a value alike since the last collectives that
// gave all their members one result.
func sameOrigin(n, m *Node, known map[[2]*Node]bool, agreed map[*Node]bool) bool {
	if known[[2]*Node{n, m}] || agreed[n] && agreed[m] {
		return true
	}
	if !n.SameWork(m) {
		return false
	}
	known[[2]*Node{n, m}] = true
	return n.Op == AllReduce || n.Op == AllGather || n.Op == Broadcast ||
		slices.EqualFunc(n.In, m.In, func(v, w *Value) bool { return sameOrigin(v.Node, w.Node, known, agreed) })
}

// TransferGroup is the ranks whose programs send or receive.
func (j *Job) TransferGroup() Group {
	transfers := make([]bool, len(j.Programs))
	for i, g := range j.Programs {
		transfers[i] = slices.ContainsFunc(g.Nodes, (*Node).Transfers)
	}
	if !slices.Contains(transfers, false) || !slices.Contains(transfers, true) {
		return Group{Axes: j.Mesh.All()}
	}
	var ranks []int
	for rank := range j.Mesh.Ranks() {
		if transfers[j.ProgramOf(rank)] {
			ranks = append(ranks, rank)
		}
	}
	return Group{Ranks: ranks}
}

// A JobRef is a job that only this module can look into. The public API wraps one.
type JobRef struct{ job *Job }

// Ref hides a job.
func Ref(job *Job) JobRef { return JobRef{job} }

// Deref is the inverse of Ref.
func Deref(ref JobRef) *Job { return ref.job }

// Given is Deref for a user's argument, which may be nil or zero.
func Given(ref *JobRef) (*Job, error) {
	if ref == nil || ref.job == nil {
		return nil, errors.New("there is no job: make one with graph.Trace or graph.Load")
	}
	return ref.job, nil
}
