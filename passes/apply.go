package passes

import (
	"cmp"
	"fmt"
	"math"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/ir"
)

// Options steer Apply.
type Options struct {
	// Target prices the choices that passes make. It must be given.
	Target cost.Target
	// Recompute applies to every layer.
	Recompute Mode
	// Disable and Force name passes to skip, and passes to apply wherever they are legal.
	Disable, Force []string
	// Until is the last pass to run. If it is empty they all run, and the job is ready to be lowered.
	Until string
}

// Apply runs the passes that a job has not yet been through, and returns the job that results. It assumes
// that memory is ample; lockstep.Compile instead repeats the passes until the job fits.
func Apply(job *graph.Job, o Options) (*graph.Job, error) {
	given, err := ir.Given((*ir.JobRef)(job))
	if err != nil {
		return nil, err
	}
	config := Config{Recompute: Recompute{Mode: o.Recompute}, Ceiling: math.MaxInt64 / 2, Disable: o.Disable, Force: o.Force}
	last := cmp.Or(o.Until, table[len(table)-1].name)
	from, errFrom := After(given.After)
	to, errTo := After(last)
	if err := cmp.Or(errFrom, errTo, config.Validate(), o.Target.Validate()); err != nil {
		return nil, err
	}
	switch {
	case to < from:
		return nil, fmt.Errorf("the job has been through pass %s already", last)
	case o.Recompute > Attention:
		return nil, fmt.Errorf("there is no recomputation mode %d", o.Recompute)
	}
	ranks := given.Ranks()
	return public(eachProgram(given, last, func(i int, g *ir.Graph) error {
		config.Pricer = o.Target.Pricer(ranks[i][0])
		Run(g, &config, from, to)
		return nil
	}))
}

// After is the position in Names of the pass that follows the named one, or 0 for the empty name.
func After(name string) (int, error) {
	if name == "" {
		return 0, nil
	}
	i, err := index(name)
	return i + 1, err
}

// eachProgram makes a new job, whose programs are changed copies of the given one's.
func eachProgram(given *ir.Job, after string, change func(i int, g *ir.Graph) error) (*ir.Job, error) {
	job := &ir.Job{Mesh: given.Mesh, Assignment: given.Assignment, After: after, Traced: cmp.Or(given.Traced, given), Routing: given.Routing}
	for i, g := range given.Programs {
		g = g.Clone()
		if err := change(i, g); err != nil {
			return nil, err
		}
		job.Programs = append(job.Programs, g)
	}
	return job, nil
}

func public(job *ir.Job, err error) (*graph.Job, error) {
	if err != nil {
		return nil, err
	}
	return new(graph.Job(ir.Ref(job))), nil
}
