// Package captured checks and simulates a PyTorch job from the file that lockstep capture wrote.
//
// The file lists, for each captured rank, what the script did in order: ops, collectives, events, waits,
// allocations and frees. No pass touches them. They become tasks on lanes, where a lane is the host's
// thread, a CUDA stream or a communicator's stream. One player runs the tasks of all ranks together:
// with no durations to find disagreements and deadlocks, and with the cost model's to time a step.
// docs/pytorch.md gives the format and the model.
package captured

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/fault"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/torchcost"
)

// A Job is a capture file.
type Job struct {
	Header
	// Ranks are those that were captured, ascending.
	Ranks       []*Rank
	Fingerprint string
}

// A Header says what was run.
type Header struct {
	Command []string `json:"command"`
	World   int      `json:"world"`
	// Captured counts the ranks in the file, so that a file cut off between two is noticed.
	Captured int `json:"captured"`
}

// A Rank is what one process did.
type Rank struct {
	Number int    `json:"rank"`
	Torch  string `json:"torch"`
	Ending Ending `json:"-"`

	places   []place
	ops      []signature
	groups   []*group
	storages []storage
	actions  []action
	runs     []run
	calls    []*call
	steps    []stepEnd
	guesses  []guess
	notes    []string
	warnings []string
	events   int
}

// An Ending says why a rank's record stops.
type Ending struct {
	How EndingKind `json:"how"`
	// Detail is the traceback of a rank that failed or hung.
	Detail string `json:"detail"`
	// Starved is set if the rank went on without a value that a peer should have sent.
	Starved bool `json:"starved"`
}

// An EndingKind is one of the ways to end.
type EndingKind string

// The endings. A rank is cut once it has made the steps that were asked for.
const (
	Finished EndingKind = "finished"
	Cut      EndingKind = "cut"
	Failed   EndingKind = "failed"
	Hung     EndingKind = "hung"
)

// A place is the user's lines that led to a call, innermost first, and the library function that the first called.
type place struct {
	Frames []frame `json:"frames"`
	Via    string  `json:"via"`
}

type frame struct {
	File     string `json:"file"`
	Line     int    `json:"line"`
	Function string `json:"function"`
}

func (f frame) String() string { return fmt.Sprintf("%s:%d", f.File, f.Line) }

func (p place) line() string {
	if len(p.Frames) == 0 {
		return "a library's own thread"
	}
	return p.Frames[0].String()
}

func (p place) String() string {
	if p.Via == "" {
		return p.line()
	}
	return p.line() + ", in " + p.Via
}

// A signature is an op with its shapes, whatever memory it is run on.
type signature struct {
	Name string `json:"name"`
	Args []struct {
		Name    string    `json:"name"`
		Tensors []tensor  `json:"tensors"`
		Numbers []float64 `json:"numbers"`
		Written bool      `json:"written"`
	} `json:"args"`
	Results []tensor `json:"results"`
	// View is set if the op touches no element.
	View bool `json:"view"`

	// operands are the tensors of the arguments, and then the results.
	operands []operand
}

type tensor struct {
	DType   string  `json:"dtype"`
	Shape   []int64 `json:"shape"`
	Strides []int64 `json:"strides"`
	Host    bool    `json:"host"`
}

// An operand says which bytes a tensor uses, from its offset on. A dense one uses every one of them.
type operand struct {
	bytes          int64
	dense, written bool
}

// A location is where a tensor starts. The storage of a tensor on the host is onHost.
type location struct {
	Storage int   `json:"storage"`
	Offset  int64 `json:"offset"`
}

const onHost = -1

// A storage is one allocation. It is alive from the run at index born until that at index freed.
type storage struct {
	bytes       int64
	place       int
	born, freed int
	role        lir.Role
}

// A run is one launch of an op. Each call has one too, so that pricing sees the memory that it uses.
type run struct {
	op, place, stream, region int
	flags                     runFlags
	locations                 []location
	call                      *call
}

type runFlags int

const (
	inBackward runFlags = 1 << iota
	byDTensor
	withTF32
)

// An action is one thing that the host did.
type action struct {
	kind actionKind
	// index is that of a run or of an event.
	index, stream, place int
}

type actionKind uint8

const (
	launch      actionKind = iota // of an op or a call
	recordEvent                   // on a stream
	waitEvent                     // a stream waits
	syncEvent                     // the host waits
	syncDevice                    // the host waits for every stream
	endStep
)

type stepEnd struct {
	// By is "optimizer", or "backward" in a job that has none.
	By         string `json:"by"`
	Stream     int    `json:"stream"`
	Parameters int64  `json:"parameters"`
	runs       int    // made before it
}

// A guess is a value that the script read, and that only a real run could know.
type guess struct {
	Place int      `json:"place"`
	Use   guessUse `json:"use"`
}

type guessUse string

const (
	branchedOn guessUse = "branch"
	sizedBy    guessUse = "size"
	onlyRead   guessUse = "read"
)

// A group is a process group on one backend. Ranks share the one value for it.
type group struct {
	Name    string `json:"name"`
	Ranks   []int  `json:"ranks"`
	Backend string `json:"backend"`
}

func (g *group) nccl() bool { return g.Backend == "nccl" }

// A call is a collective, or transfers that start together.
type call struct {
	Op        callOp     `json:"op"`
	Group     int        `json:"group"`
	Place     int        `json:"place"`
	Stream    int        `json:"stream"`
	Event     int        `json:"event"`
	Backward  bool       `json:"backward"`
	Inputs    []buffer   `json:"inputs"`
	Outputs   []buffer   `json:"outputs"`
	Transfers []transfer `json:"transfers"`
	Root      int        `json:"root"`
	Reduction string     `json:"reduction"`
	// Sends and Receives count an all-to-all's elements, by member.
	Sends    []int64 `json:"sends"`
	Receives []int64 `json:"receives"`

	rank  *Rank
	group *group
	step  int // how many the rank had ended
}

type callOp string

const (
	allReduce     callOp = "all_reduce"
	allGather     callOp = "all_gather"
	reduceScatter callOp = "reduce_scatter"
	allToAll      callOp = "all_to_all"
	broadcast     callOp = "broadcast"
	reduce        callOp = "reduce"
	gather        callOp = "gather"
	scatter       callOp = "scatter"
	barrier       callOp = "barrier"
	send          callOp = "send"
	recv          callOp = "recv"
	batch         callOp = "batch"
)

func (op callOp) transfers() bool { return op == send || op == recv || op == batch }
func (op callOp) rooted() bool {
	return op == broadcast || op == reduce || op == gather || op == scatter
}

type buffer struct {
	DType    string `json:"dtype"`
	Elements int64  `json:"elements"`
	location
}

func (b buffer) String() string { return fmt.Sprintf("%d %s", b.Elements, b.DType) }
func (b buffer) bytes() int64   { return b.Elements * torchcost.ElementBytes(b.DType) }

type transfer struct {
	Send bool `json:"send"`
	Peer int  `json:"peer"`
	Tag  int  `json:"tag"`
	buffer
}

// anyRank is the peer of a receive that takes from whichever rank sends first.
const anyRank = -1

// buffers gives what a call reads and what it writes.
func (c *call) buffers() (read, written []buffer) {
	for _, t := range c.Transfers {
		if t.Send {
			read = append(read, t.buffer)
		} else {
			written = append(written, t.buffer)
		}
	}
	switch isRoot := c.Root == c.rank.Number; {
	case c.Op.transfers():
		return read, written
	case c.Op == broadcast && isRoot, c.Op == reduce && !isRoot:
		return c.Inputs, nil
	}
	return c.Inputs, c.Outputs
}

// volume is the size by which a call is priced: its larger side.
func (c *call) volume() int64 {
	read, written := c.buffers()
	volume := max(totalBytes(read), totalBytes(written))
	if (c.Op == gather || c.Op == scatter) && c.Root != c.rank.Number {
		return volume * int64(len(c.group.Ranks))
	}
	return volume
}

func totalBytes(buffers []buffer) (bytes int64) {
	for _, b := range buffers {
		bytes += b.bytes()
	}
	return bytes
}

func (c *call) place() place { return c.rank.places[c.Place] }

// Numbers lists the captured ranks.
func (j *Job) Numbers() []int {
	numbers := make([]int, len(j.Ranks))
	for i, r := range j.Ranks {
		numbers[i] = r.Number
	}
	return numbers
}

// rank is nil if that rank was not captured.
func (j *Job) rank(number int) *Rank {
	i, found := slices.BinarySearchFunc(j.Ranks, number, func(r *Rank, number int) int { return cmp.Compare(r.Number, number) })
	if !found {
		return nil
	}
	return j.Ranks[i]
}

// Steps counts the steps that every rank with any has made.
func (j *Job) Steps() (steps int) {
	for _, r := range j.Ranks {
		if count := len(r.steps); count > 0 && (steps == 0 || count < steps) {
			steps = count
		}
	}
	return steps
}

// Failure tells of the rank that is the likeliest cause, if any failed or hung.
func (j *Job) Failure() error {
	var cause *Rank
	var alike []int
	for _, r := range j.Ranks {
		if r.Ending.How != Failed && r.Ending.How != Hung {
			continue
		}
		if cause == nil || cause.Ending.Starved && !r.Ending.Starved {
			cause, alike = r, nil
		}
		if r.Ending == cause.Ending {
			alike = append(alike, r.Number)
		}
	}
	if cause == nil {
		return nil
	}
	detail := strings.TrimSpace(cause.Ending.Detail)
	if cause.Ending.Starved {
		detail += "\nBefore that, it went on without a value that another rank should have sent, or that rank was not captured."
	}
	return fmt.Errorf("%s %s:\n%s", fault.RankNames(alike), cause.Ending.How, detail)
}
