package checkpoint

import (
	"context"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/cluster"
	"github.com/lockstep-ml/lockstep/runtime/internal/session"
)

// A Job is a session and, if its other ranks are in other processes, the way to those. All of them make
// the same calls, on a folder that they share. An error in one is returned by them all.
type Job struct {
	Session *session.Session
	// Member and Lane, in which the rounds are held, are nil in a job of one process.
	Member *cluster.Member
	Lane   *cluster.Lane
	// Unsaved has the states that checkpoints leave out.
	Unsaved map[string]bool
	// Keep is how many checkpoints a save leaves.
	Keep int
	// Buffer takes a copy of as much of the state as fits, which is then written without the session.
	Buffer []byte
}

// agree is a round of the job's processes, of which there may be only this one.
func agree[In, Out any](ctx context.Context, j Job, name string, mine In, decide func([]In) (Out, error)) (Out, error) {
	if j.Member == nil {
		return decide([]In{mine})
	}
	return cluster.AgreeIn(ctx, j.Lane, name, mine, decide)
}

// firstError gives every process the error of the first that has one. The job goes on.
func (j Job) firstError(ctx context.Context, name string, mine error) error {
	if j.Member == nil {
		return mine
	}
	return j.Lane.FirstError(ctx, name, mine)
}

func (j Job) work(task string) {
	if j.Member != nil {
		j.Lane.Work(task)
	}
}

func (j Job) fail(err error) error {
	if j.Member == nil {
		return err
	}
	return j.Member.Fail(err)
}

// interruption is why work should be given up, if ctx or the job has ended.
func (j Job) interruption(ctx context.Context) error {
	if j.Member == nil || ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return context.Cause(j.Member.Life())
}

// describe is the manifest of the session's state, without pieces.
func (j Job) describe(notes Notes) (*manifest, []*state) {
	plan := j.Session.Plan()
	m := &manifest{Step: j.Session.Steps(), Notes: notes, Mesh: plan.Job.Mesh.String(), Tensors: map[string]*entry{}}
	m.Sizing = j.Session.Sizing()
	states := slices.DeleteFunc(statesOf(plan), func(s *state) bool { return j.Unsaved[s.name] })
	for _, s := range states {
		m.Tensors[s.name] = &entry{DType: s.DType.String(), Shape: append([]int64{}, s.Shape...), PerRank: s.perRank}
	}
	return m, states
}
