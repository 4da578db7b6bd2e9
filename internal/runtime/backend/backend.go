// Package backend states what the fake, host and CUDA backends each provide.
package backend

import (
	"context"

	"github.com/lockstep-ml/lockstep/internal/lower"
)

// A Rank holds one rank's arena, zeroed at first, and runs its Program. One goroutine at a time
// may use it, though not always the same one. Its methods take effect in the order of their calls.
type Rank interface {
	// Write copies data into the arena. The caller may reuse data at once.
	Write(offset int64, data []byte) error
	// Read fills data from the arena.
	Read(offset int64, data []byte) error
	// Start begins the calls. It need not wait for them, nor for other ranks.
	Start(ctx context.Context, calls []lower.Call) error
	// Wait returns when all that was started has finished, has failed, or ctx ends. After an error
	// the rank can only be closed.
	Wait(ctx context.Context) error
	// Close stops whatever still runs and releases everything.
	Close() error
}
