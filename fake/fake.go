// Package fake is the backend that holds no data. Its folders hold the rest of what runs on shapes
// alone: the cross-rank check and the simulator.
package fake

import (
	"context"
	"errors"

	"github.com/lockstep-ml/lockstep/internal/backend"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

// ErrNoData is the error of reading a tensor.
var ErrNoData = errors.New("the fake backend holds no data: only dtypes, shapes and layouts are known")

// NewRank makes a rank that accepts every write and step, and does nothing. It is for package runtime, whose
// Fake backend it is.
func NewRank() backend.Rank { return rank{} }

type rank struct{}

func (rank) Write(int64, []byte) error                     { return nil }
func (rank) Read(int64, []byte) error                      { return ErrNoData }
func (rank) Start(ctx context.Context, _ []lir.Call) error { return context.Cause(ctx) }
func (rank) Wait(ctx context.Context) error                { return context.Cause(ctx) }
func (rank) Close() error                                  { return nil }
