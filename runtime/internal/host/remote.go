package host

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/lockstep-ml/lockstep/internal/backend"
	"github.com/lockstep-ml/lockstep/internal/element"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

// A Transport reaches the ranks in other processes. Send does not wait for the matching Receive, and
// a tag is used once between two ranks.
type Transport interface {
	Send(ctx context.Context, to int, tag string, data []byte) error
	Receive(ctx context.Context, from int, tag string) ([]byte, error)
}

// A Remote is a rank whose peers are in other processes. Each member of a collective sends every other
// what that one needs, and computes its own result as a single process would, bit for bit.
type Remote struct {
	*rank
	transport Transport
	ctx       context.Context // ends when the rank fails

	mu        sync.Mutex
	pending   []*ir.Node
	last      *ir.Node
	ended     int64
	computing int
}

// OpenRemote allocates and prepares one rank of the job.
func OpenRemote(plan *lir.Plan, id int, transport Transport, o Options) (*Remote, error) {
	p := plan.ProgramOf(id)
	if err := errors.Join(fitsMemory(o.needs(plan, id), "this rank", AvailableMemory()), Supports(p)); err != nil {
		return nil, err
	}
	inner, err := newRank(id, p, newFabric(), o)
	if err != nil {
		return nil, err
	}
	r := &Remote{rank: inner, transport: transport}
	r.ctx, inner.fabric.onFail = context.WithCancelCause(context.Background())
	inner.remote = r
	return r, nil
}

// Progress implements backend.Observable.
func (r *Remote) Progress() backend.Progress {
	r.mu.Lock()
	defer r.mu.Unlock()
	p := backend.Progress{Ended: r.ended, Computing: r.computing > 0}
	if r.last != nil {
		p.Last = backend.Describe(r.id, r.last)
	}
	if len(r.pending) > 0 {
		p.Pending = backend.Describe(r.id, r.pending[0])
	}
	return p
}

func (r *Remote) noteComputing(change int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.computing += change
}

func (r *Remote) communicate(t task, w *workspace) (err error) {
	r.mu.Lock()
	r.pending = append(r.pending, t.Node)
	r.mu.Unlock()
	if t.Node.Transfers() {
		err = r.exchange(t, w)
	} else {
		err = r.collective(t.parts[0], tagOf(t, 0), w)
	}
	if err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	i := slices.Index(r.pending, t.Node)
	r.pending, r.last, r.ended = slices.Delete(r.pending, i, i+1), t.Node, r.ended+1
	return nil
}

// tagOf names a meeting. A channel's name is hashed because it lists all the members.
func tagOf(t task, part int) string {
	return fmt.Sprintf("%d %.8x", t.turns[part], sha256.Sum256([]byte(t.parts[part].seat.channel)))
}

// exchange has each receiver confirm, so that a send ends with its receive, as it does in one process.
func (r *Remote) exchange(t task, w *workspace) error {
	var sends, receives, confirmations []func() error
	var own []*part
	var ownTurns []int64
	for i, p := range t.parts {
		from, to, tag := p.members[0], p.members[1], tagOf(t, i)
		switch from {
		case to:
			own, ownTurns = append(own, p), append(ownTurns, t.turns[i])
		case r.id:
			sends = append(sends, func() error { return r.send(to, tag, p.in) })
			confirmations = append(confirmations, func() error {
				_, err := r.receive(to, tag, nil)
				return err
			})
		default:
			receives = append(receives, func() error {
				got, err := r.receive(from, tag, p.out)
				if err != nil {
					return err
				}
				copy(p.out[0].data, got[0].data)
				return r.send(from, tag, nil)
			})
		}
	}
	for _, do := range slices.Concat(sends, receives, confirmations) {
		if err := do(); err != nil {
			return err
		}
	}
	return r.fabric.communicate(own, ownTurns, w)
}

func (r *Remote) collective(p *part, tag string, w *workspace) (err error) {
	self := p.seat.index
	for to, peer := range p.members {
		if to != self {
			if err := r.send(peer, tag, p.shares(self, to)); err != nil {
				return err
			}
		}
	}
	shares := make([][]tensor, len(p.members))
	for from, peer := range p.members {
		if shares[from] = p.shares(from, self); from != self {
			if shares[from], err = r.receive(peer, tag, shares[from]); err != nil {
				return err
			}
		}
	}
	for call, out := range p.out {
		var terms []tensor
		for _, given := range shares {
			if given != nil {
				terms = append(terms, given[call])
			}
		}
		switch w.reset(); {
		case len(terms) == 0:
			clear(out.data)
		case p.Op == ir.AllReduce || p.Op == ir.ReduceScatter || p.Op == ir.Reduce:
			reduceMembers(p.Collective().Reducer, out, terms, 0, w)
		default:
			for i, term := range terms {
				copy(out.chunk(i, len(terms)), term.data)
			}
		}
	}
	return nil
}

// shares is what one member gives another in each call of a bucket, cut from this rank's operands.
func (p *part) shares(from, to int) []tensor {
	if p.Op == ir.Broadcast && from != p.root() || p.Op == ir.Reduce && to != p.root() {
		return nil
	}
	shares := slices.Clone(p.in)
	if n := len(p.members); p.Op == ir.ReduceScatter || p.Op == ir.AllToAll {
		for i, t := range shares {
			shares[i].data, shares[i].elements = t.chunk(to, n), t.elements/n
		}
	}
	return shares
}

func (r *Remote) send(to int, tag string, tensors []tensor) error {
	var data []byte
	for _, t := range tensors {
		data = append(data, t.data...)
	}
	return r.transport.Send(r.ctx, to, tag, data)
}

// receive returns tensors of the same sizes as like.
func (r *Remote) receive(from int, tag string, like []tensor) ([]tensor, error) {
	data, err := r.transport.Receive(r.ctx, from, tag)
	if err != nil {
		return nil, err
	}
	tensors, bytes := slices.Clone(like), 0
	for i, t := range like {
		tensors[i].data = element.Alloc(int64(len(t.data)))
		copy(tensors[i].data, data[min(bytes, len(data)):])
		bytes += len(t.data)
	}
	if bytes != len(data) {
		return nil, fmt.Errorf("ranks disagree: rank %d sent %d bytes, but rank %d expects %d", from, len(data), r.id, bytes)
	}
	return tensors, nil
}
