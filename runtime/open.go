package runtime

import (
	"context"
	"errors"
	"fmt"
	"maps"

	"github.com/lockstep-ml/lockstep/lower"

	"github.com/lockstep-ml/lockstep/fake"
	"github.com/lockstep-ml/lockstep/internal/backend"
	"github.com/lockstep-ml/lockstep/internal/cluster"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/runtime/internal/cuda"
	"github.com/lockstep-ml/lockstep/runtime/internal/host"
)

// Supports names the first op of a program that has no kernel on the backend. It needs no device.
func (b Backend) Supports(p *lower.Program) error {
	plan, err := lir.Given((*lir.PlanRef)(p))
	if err != nil {
		return err
	}
	supports := map[Backend]func(*lir.Program) error{Host: host.Supports, CUDA: cuda.Supports, Rehearsal: cuda.Supports}[b]
	for i := 0; supports != nil && i < len(plan.Programs); i++ {
		if err := supports(plan.Programs[i]); err != nil {
			return err
		}
	}
	return nil
}

func (o GPUOptions) borrows() bool { return o.Context != 0 || len(o.Streams)+len(o.Memory) > 0 }

// backend settles Auto for a job of so many ranks.
func (o Options) backend(size int) Backend {
	if o.Backend != Auto {
		return o.Backend
	}
	if _, err := Devices(); o.GPU.borrows() || err == nil && (size == 1 || o.Cluster != nil) {
		return CUDA
	}
	return Host
}

func (o Options) hostOptions() host.Options {
	if o.ShareState == nil {
		return host.Options{}
	}
	return host.Options{Lenders: o.ShareState.hosts}
}

func (s *Session) openRanks(ctx context.Context, o Options) (ranks map[int]backend.Rank, err error) {
	plan := s.plan
	switch {
	case o.Backend == Fake:
		ranks = map[int]backend.Rank{}
		for rank := range plan.Job.Mesh.Ranks() {
			ranks[rank] = fake.NewRank()
		}
		return ranks, nil
	case o.Backend == Host && o.GPU.borrows():
		return nil, errors.New("the host backend takes no CUDA context, stream or memory")
	case o.Backend == Host && s.member == nil:
		s.hosts, err = host.Open(plan, o.hostOptions())
		return s.hosts, err
	case o.Backend == Host:
		return s.openRemote(ctx, o)
	case o.Backend == CUDA || o.Backend == Rehearsal:
		return s.openGPU(ctx, o)
	}
	return nil, fmt.Errorf("there is no backend %d", o.Backend)
}

func (s *Session) setup(o Options, device string) cluster.Setup {
	setup := cluster.Setup{
		Fingerprint: s.plan.Fingerprint(), Provenance: map[string]string{},
		Settings: map[string]string{"the device": device, "the seed": fmt.Sprint(o.Seed)},
	}
	if len(s.roomier) > 0 {
		setup.Settings["the roomier programs"] = fingerprints(s.roomier)
	}
	maps.Copy(setup.Settings, o.Settings)
	maps.Copy(setup.Provenance, o.Provenance)
	return setup
}

func (s *Session) openRemote(ctx context.Context, o Options) (map[int]backend.Rank, error) {
	if err := s.member.Compare(ctx, s.setup(o, "cpu")); err != nil {
		return nil, err
	}
	if err := s.member.Listen(); err != nil {
		return nil, err
	}
	rank, err := host.OpenRemote(s.plan, o.Cluster.Rank(), s.channel, o.hostOptions())
	s.observed, s.hosts = rank, map[int]backend.Rank{o.Cluster.Rank(): rank}
	return map[int]backend.Rank{o.Cluster.Rank(): guarded{rank, s}}, err
}

// A channel is one session's use of its cluster. The prefix keeps its keys and messages apart.
type channel struct {
	member *cluster.Member
	prefix string
}

func (c channel) Set(ctx context.Context, key string, value []byte) error {
	return c.member.Set(ctx, c.prefix+key, value)
}

func (c channel) Get(ctx context.Context, key string) ([]byte, error) {
	return c.member.Get(ctx, c.prefix+key)
}

func (c channel) Send(ctx context.Context, to int, tag string, data []byte) error {
	return c.member.Send(ctx, to, c.prefix+tag, data)
}

func (c channel) Receive(ctx context.Context, from int, tag string) ([]byte, error) {
	return c.member.Receive(ctx, from, c.prefix+tag)
}
