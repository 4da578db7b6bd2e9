package cluster

import "context"

// This file has what ranks need to end a job in good order after an error, with their state still usable.

// AwaitStop returns once the ranks have agreed on the step before which they stop. Call Stop first.
func (m *Member) AwaitStop(ctx context.Context) error {
	_, err := await(ctx, m, m.stopKnown)
	return err
}

// FirstError holds a round that gives every rank the error of the lowest rank that has one, as a *Failure;
// or nil. The job goes on until a rank passes that to Fail.
func (m *Member) FirstError(ctx context.Context, name string, err error) error {
	return m.main.FirstError(ctx, name, err)
}

// FirstError is Member.FirstError in any lane.
func (l *Lane) FirstError(ctx context.Context, name string, err error) error {
	m := l.member
	var mine *Failure
	if err != nil {
		mine = ownFailure(m.options.Rank, m.host, err)
	}
	first, err := AgreeIn(ctx, l, name, mine, func(all []*Failure) (*Failure, error) {
		for _, f := range all {
			if f != nil {
				return f, nil
			}
		}
		return nil, nil
	})
	switch {
	case err != nil || first == nil:
		return err
	case mine != nil && mine.Reason == first.Reason:
		return mine // which also has the original error
	}
	return first
}
