package graph

import (
	"errors"
	"fmt"
	"io"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/textfile"
)

// A Job is the traced programs of all the ranks of a mesh. It never changes.
type Job ir.JobRef

func (j *Job) internal() *ir.Job { return ir.Deref(ir.JobRef(*j)) }

func newJob(job *ir.Job, err error) (*Job, error) {
	if err != nil {
		return nil, err
	}
	j := Job(ir.Ref(job))
	return &j, nil
}

// Trace records what step does. It calls step once, or, if step asks for coordinates, once for each
// answer that it can get; so step must do the same whenever it gets the same answers.
func Trace(mesh Mesh, step func(b *Builder)) (*Job, error) {
	if step == nil {
		return nil, errNoStep
	}
	return newJob(ir.Trace(mesh.internal(), onInternalBuilder(step)))
}

var errNoStep = errors.New("there is no function to trace")

func onInternalBuilder(step func(b *Builder)) func(*ir.Builder) {
	return func(b *ir.Builder) {
		defer blameCaller()
		step(&Builder{ir: b})
	}
}

// Load reads a job in the text form, which docs/graph-format.md describes.
func Load(path string) (*Job, error) {
	text, err := textfile.Read(path, ir.MaxTextBytes)
	if err != nil {
		return nil, err
	}
	return newJob(ir.ParseJob(path, text))
}

// Parse is Load for text in memory. Errors give the name, a line and a column.
func Parse(name string, text []byte) (*Job, error) {
	text, err := textfile.Decode(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return newJob(ir.ParseJob(name, text))
}

// WriteText writes the job in the text form.
func (j *Job) WriteText(w io.Writer) error { return j.internal().WriteText(w) }

// Mesh is the mesh that the job was traced on.
func (j *Job) Mesh() Mesh { return publicMesh(j.internal().Mesh) }

// Programs is the number of distinct programs among the ranks.
func (j *Job) Programs() int { return len(j.internal().Programs) }

// WriteProgram writes only the program that one rank runs.
func (j *Job) WriteProgram(w io.Writer, rank int) error {
	job := j.internal()
	if rank < 0 || rank >= job.Mesh.Ranks() {
		return fmt.Errorf("there is no rank %d among %d", rank, job.Mesh.Ranks())
	}
	return (&ir.Job{Mesh: job.Mesh, Programs: []*ir.Graph{job.Programs[job.ProgramOf(rank)]}, After: job.After, Comment: job.Comment}).WriteText(w)
}

// TypeOn is the type of a named input, state or output on a rank, if that rank has one.
func (j *Job) TypeOn(rank int, name string) (Type, bool) {
	job := j.internal()
	if rank < 0 || rank >= job.Mesh.Ranks() {
		return Type{}, false
	}
	for _, n := range job.Programs[job.ProgramOf(rank)].Nodes {
		switch {
		case n.Name() != name:
		case n.Op == ir.Input || n.Op == ir.State:
			return publicType(job.Mesh, n.Out[0].Type), true
		case n.Op == ir.Output:
			return publicType(job.Mesh, n.In[0].Type), true
		}
	}
	return Type{}, false
}
