// Package cluster keeps the processes of a job in step, and finds the one cause when the job fails.
//
// Rank 0 hosts a hub, and every rank keeps a control connection to it. That carries heartbeats, a
// small key-value store, and rounds in which the ranks agree on something. The hub alone decides
// whose fault a failure is, unless the hub itself is lost, and so all ranks tell the same story.
// Tensors travel apart from all this, over NCCL or over links between two ranks.
package cluster

import (
	"encoding/json"
	"net"
	"sync"
	"time"

	"github.com/lockstep-ml/lockstep/internal/cluster/wire"
)

// The kinds of frame. A connection's first is one of join, link and ask.
const (
	kindJoin    byte = iota + 1 // a hello
	kindLink                    // a hello; every later frame is data
	kindAsk                     // answered with a Status for each rank
	kindRefused                 // to a newcomer: why, as text
	kindWelcome                 // a welcome
	kindReady                   // every rank has joined
	kindBeat                    // a Status, and the hub's empty echo
	kindSet                     // tag: key
	kindGet                     // tag: the answer's tag; body: key
	kindValue                   // the answer to kindGet, or a round's outcome
	kindRound                   // a contribution
	kindStop                    // to the hub: a request; from it: a question, answered with kindSteps
	kindSteps                   // to the hub: the steps begun; from it: the most of those
	kindFailure                 // a Failure
	kindSuspect                 // a Failure that another's may explain
	kindOver                    // every rank has left in good order
	kindData
)

// Limits on a frame's body.
const (
	maxHello   = 4 << 10
	maxControl = 64 << 20
	maxData    = 16 << 30
)

const (
	handshakeTimeout = 10 * time.Second
	// linkTimeout is how long a machine may leave packets unacknowledged. A frozen process still
	// acknowledges them, so this tells a cut link apart and need not wait for the job's timeout.
	linkTimeout = 15 * time.Second
)

var keepAlive = net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: 2 * time.Second, Count: 5}

type hello struct {
	Rank, Size int
	Host       string
	// Job is the hub's random name, where the sender knows it.
	Job string
}

type welcome struct {
	Job     string
	Timeout time.Duration
}

type contribution struct {
	Round string
	Steps int64
	Data  json.RawMessage
	Lane  int `json:",omitempty"`
}

// message encodes a value of this package's own types, which cannot fail.
func message(kind byte, value any) wire.Frame {
	body, _ := json.Marshal(value)
	return wire.Frame{Kind: kind, Body: body}
}

// An inbox holds messages until they are asked for. Each address is used once.
type inbox struct {
	mu    sync.Mutex
	slots map[slot]chan []byte
}

type slot struct {
	from int
	tag  string
}

// fromHub is the sender of what comes over the control connection.
const fromHub = -1

func (b *inbox) at(s slot) chan []byte {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.slots[s] == nil {
		b.slots[s] = make(chan []byte, 1)
	}
	return b.slots[s]
}

func (b *inbox) put(s slot, data []byte) {
	select {
	case b.at(s) <- data:
	default:
	}
}

func (b *inbox) remove(s slot) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.slots, s)
}
