package ir

import (
	"cmp"
	"math"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/pipeline"
)

// This file lets a job size its exchanges of tokens for less than the worst routing. Such a job measures how full
// each exchange gets, and all its ranks agree on the result before any state changes. If one has overflowed, the
// step changes nothing, and the runtime repeats it with a program that was traced with more room.

// The scalar outputs of a job that has a Room. They are the same on all ranks.
const (
	// ImbalanceOutput is the f32 load of the step's fullest exchange, as a multiple of its even share.
	ImbalanceOutput = "routing.imbalance"
	// OverflowOutput is a bool that says that some token found no room, so the step's other outputs mean nothing.
	OverflowOutput = "routing.overflow"
)

// A Room sizes a job's exchanges of tokens.
type Room struct {
	// Imbalance is the multiple of an even share that they hold. It may be +Inf.
	Imbalance float64
	// Turns, unless 0, asks for the least memory: each exchange takes its tokens in so many turns, and
	// keeps nothing for the backward pass.
	Turns int
}

// RoomForAll is the room that no routing overflows.
func RoomForAll(turns int) Room { return Room{Imbalance: math.Inf(1), Turns: turns} }

// MaxExchangeChunks bounds the parts into which a rank cuts the tokens that it sends to the experts.
const MaxExchangeChunks = 16

// A Routing says what room a job was traced with, and how to get more.
type Routing struct {
	Room
	// Worst is the greatest imbalance that any routing can cause.
	Worst float64
	// Retrace gives the same job, with the same tensors on the same ranks, for another room. It is nil for
	// a job that was read from text.
	Retrace func(Room) (*Job, error)
	// LastResort is the job with RoomForAll. It is nil unless that has been compiled or read.
	LastResort *Job
}

// CanOverflow reports whether some routing needs more room than the job has. The Routing may be nil.
func (r *Routing) CanOverflow() bool { return r != nil && r.Imbalance < r.Worst }

// Imbalance is what the job's exchanges have room for.
func (j *Job) Imbalance() float64 {
	if j.Routing == nil {
		return math.Inf(1)
	}
	return j.Routing.Imbalance
}

// TraceWithRoom is Trace for a job whose exchanges have the given room. It keeps f, to trace it again.
func TraceWithRoom(mesh Mesh, room Room, f func(*Builder)) (*Job, error) {
	return traceWithRoom(mesh, room, nil, f)
}

func traceWithRoom(mesh Mesh, room Room, cuts *cutting, f func(*Builder)) (*Job, error) {
	shared := &sharedTrace{agreed: map[*Node]bool{}, cutting: cuts, routing: &Routing{Room: room}}
	job, err := trace(mesh, shared, func(b *Builder) {
		f(b)
		b.RoutedAll()
	})
	if err != nil {
		return nil, err
	}
	job.Routing = shared.routing
	// A pipeline keeps its cuts, since they decide which stage holds each state.
	job.Routing.Retrace = func(other Room) (*Job, error) { return traceWithRoom(mesh, other, shared.cutting, f) }
	return job, nil
}

// Room is the room that the job is being traced with. Unless TraceWithRoom gave one, it is that of the worst case.
func (b *Builder) Room() Room {
	if r := b.shared.routing; r != nil {
		return r.Room
	}
	return Room{Imbalance: math.Inf(1)}
}

// inLeastMemory gives up deferring weight gradients, which would keep the rows of every turn of every layer.
func (r Room) inLeastMemory(c *cutting) *cutting {
	if r.Turns == 0 || c.shape.Schedule != pipeline.ZeroBubble {
		return c
	}
	eager := *c
	eager.shape.Schedule = pipeline.OneForwardOneBackward
	eager.calls = eager.shape.Calls()
	return &eager
}

// A Capacity describes a buffer of an exchange, in rows.
type Capacity struct {
	// Rows is what it holds, and Worst the most that any routing can ask of it.
	Rows, Worst int64
	// Even is what it is expected to get if each token picks its experts at random.
	Even float64
}

// A demand is an i32 vector, of which each element counts rows that one buffer was asked to hold.
type demand struct {
	Capacity
	rows *Value
}

// NoteDemand has the job watch an i32 vector of counts, none of which may pass the capacity.
func (b *Builder) NoteDemand(c Capacity, rows *Value) {
	r := b.shared.routing
	if r == nil {
		return
	}
	if b.routedAll != nil {
		b.Fail("route: in a job that is sized for an imbalance, every exchange must come before the first Update or UnlessOverflowed")
	}
	r.Worst = max(r.Worst, float64(c.Worst)/c.Even)
	b.loop.demands = append(b.loop.demands, demand{c, rows})
}

// peakOf sums up demands as f32[2]: the greatest imbalance, and the most rows that found no room.
func (b *Builder) peakOf(demands []demand) (peak *Value) {
	for len(demands) > 0 {
		c := demands[0].Capacity
		var alike []*Value
		for _, d := range demands {
			if d.Capacity == c {
				alike = append(alike, d.rows)
			}
		}
		demands = slices.DeleteFunc(slices.Clone(demands), func(d demand) bool { return d.Capacity == c })
		most := b.Reshape(b.Reduce(b.concat(alike...), Max, []int{0}), []int64{1})
		imbalance := b.Apply(Div, nil, b.Cast(most, F32), b.Scalar(F32, c.Even))
		excess := b.Cast(b.Apply(Sub, nil, most, b.Scalar(I32, float64(c.Rows))), F32)
		peak = b.greater(peak, b.concat(imbalance, excess))
	}
	return peak
}

func (b *Builder) concat(parts ...*Value) *Value {
	if len(parts) == 1 {
		return parts[0]
	}
	return b.Apply(Concat, ConcatAttrs{}, parts...)
}

// greater is the elementwise maximum of two values, of which either may be nil.
func (b *Builder) greater(x, y *Value) *Value {
	if x == nil || y == nil {
		return cmp.Or(x, y)
	}
	return b.Apply(Maximum, nil, x, y)
}

// peakOfTrip traces the body of a loop, and returns a term that carries its demands out of the loop, or nil if it has
// none. Only sums leave a loop, so the term is f32[trips, 2], with the peak in this trip's row and zeros elsewhere.
func (b *Builder) peakOfTrip(trips int64, body func()) *Value {
	outer, pos := b.loop.demands, b.Pos
	b.loop.demands = nil
	body()
	b.Pos = pos
	peak := b.peakOf(b.loop.demands)
	b.loop.demands = outer
	if peak == nil {
		return nil
	}
	own := b.Apply(Equal, nil, b.Declare(Iota, nil, Type{DType: I64, Shape: []int64{trips, 1}}), b.loop.index)
	return b.Apply(Select, nil, own, peak, b.Scalar(F32, 0))
}

// RoutedAll is a bool that all ranks agree on: whether every token of the step has found room. The first call must
// follow every exchange, and stand outside any loop. It is nil in a job that has no Room.
func (b *Builder) RoutedAll() *Value {
	if b.shared.routing == nil || b.routedAll != nil {
		return b.routedAll
	}
	if b.loop.index != nil {
		b.Fail("the ranks can agree on their routing only outside the loop over micro-batches")
	}
	within := b.Context
	b.Context = Context{Pos: b.Pos, Section: b.Section}
	peak := b.greater(b.Full(Type{DType: F32, Shape: []int64{2}}, 0), b.peakOf(b.loop.demands))
	for _, byTrip := range b.peaks {
		peak = b.greater(peak, b.Reduce(byTrip, Max, []int{0}))
	}
	peak = b.Collective(AllReduce, CollectiveAttrs{Group: Group{Axes: b.mesh.All()}, Reducer: Max}, 0, peak)
	overflow := b.Cast(b.Reshape(b.Slice(peak, 0, 1, 1), nil), Bool)
	b.Output(ImbalanceOutput, b.Reshape(b.Slice(peak, 0, 0, 1), nil))
	b.Output(OverflowOutput, overflow)
	b.routedAll, b.Context = b.Apply(Not, nil, overflow), within
	return b.routedAll
}

// unlessOverflowed is a state's new value x, or the state itself in a step that has overflowed.
func (b *Builder) unlessOverflowed(state, x *Value) *Value {
	routedAll := b.RoutedAll()
	if routedAll == nil || !x.Type.Equal(state.Type) {
		return x
	}
	// An optimizer that skips such a step itself needs no second pass over its state.
	if condition, otherwise := selection(x); otherwise == state && implies(condition, routedAll) {
		return x
	}
	return b.Apply(Select, nil, routedAll, x, state)
}

// selection gives the condition of the Select that made x, and what x is where that is false. They are nil if x was made
// in another way, or if it is a result of a formula and they are not that formula's operands.
func selection(x *Value) (condition, otherwise *Value) {
	n := x.Node
	if n.Op == Select {
		return n.In[0], n.In[2]
	}
	if n.Op != Fused {
		return nil, nil
	}
	body, operands := n.Region(), len(n.In)
	result := body.Results[slices.Index(n.Out, x)]
	if result < operands {
		return nil, nil
	}
	last := body.Steps[result-operands]
	if last.Op != Select || last.Args[0] >= operands || last.Args[2] >= operands {
		return nil, nil
	}
	return n.In[last.Args[0]], n.In[last.Args[2]]
}

// implies reports whether a condition is the other, or a conjunction that has it as a term.
func implies(condition, other *Value) bool {
	return condition == other ||
		condition.Node.Op == And && (implies(condition.Node.In[0], other) || implies(condition.Node.In[1], other))
}
