package captured

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"

	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/torchcost"
)

// Magic begins a capture file, and Version follows it.
const (
	Magic   = "lockstep capture"
	Version = 1
)

// The limits of a capture file. docs/pytorch.md states them.
const (
	MaxFileBytes = 2 << 30
	MaxWorld     = 1 << 20
	MaxRanks     = 256
	maxLineBytes = 16 << 20
	maxDims      = 64
	// maxBytes bounds a tensor, a storage and an offset, so that sums of them cannot overflow.
	maxBytes = 1 << 44
)

var roles = map[string]lir.Role{"parameter": lir.Parameter, "gradient": lir.Gradient, "optimizer": lir.Optimizer}

// A parser reads one line at a time. After an error, what it has built is dropped.
type parser struct {
	job    *Job
	rank   *Rank // nil between ranks
	groups map[string]*group
	// numbers are those of the current line.
	numbers []int64
}

// Parse reads a capture file's text.
func Parse(text []byte) (*Job, error) {
	first, rest, _ := bytes.Cut(text, []byte("\n"))
	version, ours := bytes.CutPrefix(bytes.TrimSpace(first), []byte(Magic+" "))
	if !ours {
		return nil, fmt.Errorf("it does not begin with %q", Magic)
	}
	if string(version) != strconv.Itoa(Version) {
		return nil, fmt.Errorf("it is a capture of version %.20q, and this lockstep reads version %d", version, Version)
	}
	p, hash, number := parser{job: &Job{}, groups: map[string]*group{}}, sha256.New(), 1
	for line := range bytes.Lines(rest) {
		number++
		line = bytes.TrimSpace(line)
		hash.Write(line)
		if err := p.line(line); err != nil {
			return nil, fmt.Errorf("line %d: %w", number, err)
		}
	}
	switch {
	case p.rank != nil:
		return nil, fmt.Errorf("it is cut off in the middle of rank %d", p.rank.Number)
	case len(p.job.Ranks) < max(p.job.Captured, 1):
		return nil, fmt.Errorf("it is cut off after %d ranks", len(p.job.Ranks))
	}
	p.job.Fingerprint = hex.EncodeToString(hash.Sum(nil)[:8])
	return p.job, nil
}

func (p *parser) line(line []byte) error {
	keyword, rest, _ := bytes.Cut(line, []byte(" "))
	switch {
	case len(line) > maxLineBytes:
		return fmt.Errorf("it is longer than the limit of %d bytes", maxLineBytes)
	case len(line) == 0:
		return nil
	case p.job.World == 0:
		return p.header(string(keyword), rest)
	case p.rank == nil:
		return p.beginRank(string(keyword), rest)
	}
	if read, known := definitions[string(keyword)]; known {
		return read(p, rest)
	}
	form, known := actions[string(keyword)]
	if !known {
		return fmt.Errorf("%.40q is not a kind of line", keyword)
	}
	p.numbers = p.numbers[:0]
	for field := range bytes.FieldsSeq(rest) {
		number, err := strconv.ParseInt(string(field), 10, 64)
		if err != nil || number < onHost || number > maxBytes {
			return fmt.Errorf("%.40q is not a number from -1 to %d", field, maxBytes)
		}
		p.numbers = append(p.numbers, number)
	}
	if len(p.numbers) < form.numbers || len(p.numbers) > form.numbers && !form.more {
		return fmt.Errorf("%s takes %d numbers", keyword, form.numbers)
	}
	return form.read(p.rank, p.numbers)
}

func (p *parser) header(keyword string, text []byte) error {
	if keyword != "job" {
		return errors.New("the job's line must come first")
	}
	if err := json.Unmarshal(text, &p.job.Header); err != nil {
		return err
	}
	if p.job.World < 1 || p.job.World > MaxWorld {
		return fmt.Errorf("the job has %d ranks, and must have from 1 to %d", p.job.World, MaxWorld)
	}
	return nil
}

func (p *parser) beginRank(keyword string, text []byte) error {
	if keyword != "rank" {
		return errors.New("a rank's line must come here")
	}
	r, ranks := &Rank{}, p.job.Ranks
	if err := json.Unmarshal(text, r); err != nil {
		return err
	}
	switch {
	case len(ranks) == MaxRanks:
		return fmt.Errorf("it has more than the limit of %d captured ranks", MaxRanks)
	case len(ranks) > 0 && r.Number <= ranks[len(ranks)-1].Number:
		return fmt.Errorf("rank %d is repeated or out of order", r.Number)
	}
	p.rank, p.job.Ranks = r, append(ranks, r)
	return within("rank", r.Number, p.job.World)
}

func within[N int | int64](what string, number N, count int) error {
	if number < 0 || int64(number) >= int64(count) {
		return fmt.Errorf("there is no %s %d", what, number)
	}
	return nil
}

// decoded makes a reader of a line that holds one JSON value.
func decoded[T any](use func(p *parser, value T) error) func(*parser, []byte) error {
	return func(p *parser, text []byte) error {
		var value T
		if err := json.Unmarshal(text, &value); err != nil {
			return err
		}
		return use(p, value)
	}
}

type roleLine struct {
	Role     string `json:"role"`
	Storages []int  `json:"storages"`
}

var definitions = map[string]func(*parser, []byte) error{
	"op":    decoded((*parser).op),
	"group": decoded((*parser).group),
	"call":  decoded((*parser).call),
	"role":  decoded((*parser).role),
	"end":   decoded((*parser).end),
	"place": decoded(func(p *parser, at place) error {
		p.rank.places = append(p.rank.places, at)
		return nil
	}),
	"note": decoded(func(p *parser, note string) error {
		p.rank.notes = append(p.rank.notes, note)
		return nil
	}),
	"warning": decoded(func(p *parser, warning string) error {
		p.rank.warnings = append(p.rank.warnings, warning)
		return nil
	}),
	"guess": decoded(func(p *parser, g guess) error {
		p.rank.guesses = append(p.rank.guesses, g)
		return within("place", g.Place, len(p.rank.places))
	}),
	"step": decoded(func(p *parser, s stepEnd) error {
		s.runs = len(p.rank.runs)
		p.rank.steps, p.rank.actions = append(p.rank.steps, s), append(p.rank.actions, action{kind: endStep, stream: s.Stream})
		return nil
	}),
}

// actions are the lines that hold only numbers.
var actions = map[string]struct {
	numbers int
	more    bool
	read    func(r *Rank, n []int64) error
}{
	"run":   {5, true, (*Rank).readRun},
	"alloc": {3, false, (*Rank).readAlloc},
	"free": {1, false, func(r *Rank, n []int64) error {
		if err := within("storage", n[0], len(r.storages)); err != nil {
			return err
		}
		r.storages[n[0]].freed = len(r.runs)
		return nil
	}},
	"record": {2, false, func(r *Rank, n []int64) error {
		r.actions = append(r.actions, action{kind: recordEvent, index: int(n[0]), stream: int(n[1])})
		return r.newEvent(int(n[0]))
	}},
	"wait": {2, false, func(r *Rank, n []int64) error {
		r.actions = append(r.actions, action{kind: waitEvent, index: int(n[0]), stream: int(n[1])})
		return within("event", n[0], r.events)
	}},
	"sync": {2, false, func(r *Rank, n []int64) error {
		r.actions = append(r.actions, action{kind: syncEvent, index: int(n[0]), place: int(n[1])})
		return cmp.Or(within("event", n[0], r.events), within("place", n[1], len(r.places)))
	}},
	"drain": {1, false, func(r *Rank, n []int64) error {
		r.actions = append(r.actions, action{kind: syncDevice, place: int(n[0])})
		return within("place", n[0], len(r.places))
	}},
}

func (r *Rank) newEvent(number int) error {
	if number != r.events {
		return fmt.Errorf("event %d is out of order", number)
	}
	r.events++
	return nil
}

func (r *Rank) readAlloc(n []int64) error {
	if n[0] != int64(len(r.storages)) || n[1] < 0 {
		return fmt.Errorf("storage %d is out of order, or has a negative size", n[0])
	}
	r.storages = append(r.storages, storage{bytes: n[1], place: int(n[2]), born: len(r.runs), freed: math.MaxInt, role: lir.Activation})
	return within("place", n[2], len(r.places))
}

func (r *Rank) readRun(n []int64) error {
	if err := cmp.Or(within("op", n[0], len(r.ops)), within("place", n[1], len(r.places))); err != nil {
		return err
	}
	x := run{op: int(n[0]), place: int(n[1]), stream: int(n[2]), flags: runFlags(n[3]), region: int(max(n[4], 0))}
	count, pairs := len(r.ops[x.op].operands), n[5:]
	if len(pairs) != 2*count {
		return fmt.Errorf("op %d has %d tensors, each of which takes a storage and an offset", x.op, count)
	}
	x.locations = make([]location, count)
	for i := range x.locations {
		x.locations[i] = location{int(pairs[2*i]), pairs[2*i+1]}
		if err := r.checkLocation(x.locations[i]); err != nil {
			return err
		}
	}
	r.launch(x)
	return nil
}

func (r *Rank) launch(x run) {
	r.actions, r.runs = append(r.actions, action{kind: launch, index: len(r.runs)}), append(r.runs, x)
}

func (r *Rank) checkLocation(l location) error {
	switch {
	case l.Offset < 0 || l.Offset > maxBytes:
		return fmt.Errorf("the offset %d is not from 0 to %d", l.Offset, maxBytes)
	case l.Storage == onHost:
		return nil
	}
	return within("storage", l.Storage, len(r.storages))
}

func (p *parser) op(s signature) error {
	add := func(tensors []tensor, written bool) error {
		for _, t := range tensors {
			o, err := t.operand()
			if err != nil {
				return err
			}
			o.written = written
			s.operands = append(s.operands, o)
		}
		return nil
	}
	for _, arg := range s.Args {
		if err := add(arg.Tensors, arg.Written); err != nil {
			return err
		}
	}
	err := add(s.Results, true)
	p.rank.ops = append(p.rank.ops, s)
	return err
}

func (t tensor) operand() (operand, error) {
	if len(t.Shape) > maxDims || len(t.Strides) > 0 && len(t.Strides) != len(t.Shape) {
		return operand{}, fmt.Errorf("a tensor has more than %d dimensions, or not one stride for each", maxDims)
	}
	elements, extent := 1.0, 1.0
	for d, size := range t.Shape {
		if size < 0 || size > maxBytes || len(t.Strides) > 0 && t.Strides[d] < 0 {
			return operand{}, errors.New("a tensor has a negative size or stride, or too large a size")
		}
		elements *= float64(size)
		if len(t.Strides) > 0 {
			extent += float64(size-1) * float64(t.Strides[d])
		}
	}
	if len(t.Strides) == 0 || elements == 0 {
		extent = elements
	}
	if !(max(extent, elements) <= maxBytes) {
		return operand{}, fmt.Errorf("a tensor has more than the limit of %d elements", maxBytes)
	}
	return operand{bytes: int64(extent) * torchcost.ElementBytes(t.DType), dense: extent <= elements}, nil
}

func (p *parser) group(g *group) error {
	if g == nil || len(g.Ranks) == 0 {
		return errors.New("a group has no ranks")
	}
	sorted := slices.Sorted(slices.Values(g.Ranks))
	if sorted[0] < 0 || sorted[len(sorted)-1] >= p.job.World || len(slices.Compact(sorted)) < len(g.Ranks) {
		return errors.New("a group lists a rank twice, or one that the job lacks")
	}
	if !slices.Contains(g.Ranks, p.rank.Number) {
		return fmt.Errorf("rank %d is not in its own group", p.rank.Number)
	}
	key := fmt.Sprintf("%q %q %v", g.Name, g.Backend, g.Ranks)
	p.groups[key] = cmp.Or(p.groups[key], g)
	p.rank.groups = append(p.rank.groups, p.groups[key])
	return nil
}

func (p *parser) call(c call) error {
	r := p.rank
	if err := cmp.Or(within("group", c.Group, len(r.groups)), within("place", c.Place, len(r.places)), r.newEvent(c.Event)); err != nil {
		return err
	}
	c.rank, c.group, c.step = r, r.groups[c.Group], len(r.steps)
	members := len(c.group.Ranks)
	switch _, known := pricedAs[c.Op]; {
	case !known:
		return fmt.Errorf("%.40q is not a kind of call", c.Op)
	case c.Op.transfers() != (len(c.Transfers) > 0):
		return errors.New("sends, receives and batches have transfers, and other calls have none")
	case c.Op == allToAll && (len(c.Sends) != members || len(c.Receives) != members):
		return errors.New("an all-to-all needs a count for each member")
	}
	buffers := slices.Concat(c.Inputs, c.Outputs)
	for _, t := range c.Transfers {
		if (t.Send || t.Peer != anyRank) && !slices.Contains(c.group.Ranks, t.Peer) {
			return fmt.Errorf("the peer %d is not in the group", t.Peer)
		}
		buffers = append(buffers, t.buffer)
	}
	var total int64
	for _, b := range buffers {
		total += min(b.Elements, maxBytes+1)
		if b.Elements < 0 || total > maxBytes {
			return fmt.Errorf("a call must have from 0 to %d elements", maxBytes)
		}
		if err := r.checkLocation(b.location); err != nil {
			return err
		}
	}
	r.calls = append(r.calls, &c)
	r.launch(run{place: c.Place, stream: c.Stream, call: &c})
	return nil
}

func (p *parser) role(line roleLine) error {
	role, known := roles[line.Role]
	if !known {
		return fmt.Errorf("%.40q is not a role", line.Role)
	}
	for _, number := range line.Storages {
		if err := within("storage", number, len(p.rank.storages)); err != nil {
			return err
		}
		p.rank.storages[number].role = role
	}
	return nil
}

func (p *parser) end(e Ending) error {
	if !slices.Contains([]EndingKind{Finished, Cut, Failed, Hung}, e.How) {
		return fmt.Errorf("%.40q is not a way to end", e.How)
	}
	p.rank.Ending, p.rank = e, nil
	return nil
}
