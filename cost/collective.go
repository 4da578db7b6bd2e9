package cost

import (
	"fmt"
	"math/bits"

	"github.com/lockstep-ml/lockstep/internal/perf"
)

// Collective is a kind of communication among the ranks of a group.
type Collective uint8

const (
	AllReduce Collective = iota
	AllGather
	ReduceScatter
	AllToAll
	Broadcast
	Reduce
	SendRecv
)

var collectiveNames = [...]string{
	AllReduce:     "all_reduce",
	AllGather:     "all_gather",
	ReduceScatter: "reduce_scatter",
	AllToAll:      "all_to_all",
	Broadcast:     "broadcast",
	Reduce:        "reduce",
	SendRecv:      "send_recv",
}

func (c Collective) String() string {
	if int(c) < len(collectiveNames) {
		return collectiveNames[c]
	}
	return fmt.Sprintf("Collective(%d)", uint8(c))
}

// protocol is one of NCCL's trades of bandwidth for latency.
type protocol struct {
	efficiency    float64 // share of a link's bandwidth that carries payload
	fillSeconds   float64 // to fill and drain the pipeline of chunks
	linkFactor    float64 // a hop's latency within a node, relative to LL's
	networkFactor float64 // the same between nodes
}

// The protocols and the constants below are common to every GPU. They are
// fitted to nccl-tests timings, as docs/costs.md describes, apart from
// networkFactor, which follows the ring latencies in NCCL's src/graph/tuning.cc.
var (
	protocolLL     = protocol{efficiency: 0.37, fillSeconds: 0, linkFactor: 1, networkFactor: 1}
	protocolLL128  = protocol{efficiency: 0.87, fillSeconds: 8.3e-6, linkFactor: 2.8, networkFactor: 1.5}
	protocolSimple = protocol{efficiency: 1, fillSeconds: 60e-6, linkFactor: 5.0, networkFactor: 3.6}
)

const (
	// treeEfficiency is the share of the link that a tree's chain within a node sustains.
	treeEfficiency = 0.92
	// localCopyCost is the time to copy a byte within a GPU, relative to sending it.
	localCopyCost = 0.47
	// proxyStartHops is the time, in network hops, for the host's proxy thread to
	// take up a collective that leaves the node.
	proxyStartHops = 5.1
)

// CollectiveSeconds is the duration of one collective on otherwise idle links.
// bytes is nccl-tests' size: the gathered output of AllGather, the whole input
// of ReduceScatter, and each rank's buffer otherwise.
//
// Like NCCL's tuner (src/graph/tuning.cc), it prices each algorithm and
// protocol as latency + bytes / bandwidth and takes the cheapest.
func (t Target) CollectiveSeconds(kind Collective, bytes int64, p Placement) float64 {
	if p.Ranks <= 1 {
		return 0
	}
	g := t.group(p)
	size := float64(max(bytes, 0))
	best := g.direct(kind).cheapest(size)
	if kind == AllReduce {
		if g.nodes > 1 {
			best = min(best, g.tree().cheapest(size))
		}
		if t.GPU.NVLSBandwidth > 0 && g.perNode > 2 {
			best = min(best, g.nvls(t.GPU.NVLSBandwidth).seconds(size, protocolSimple))
		}
	}
	return t.GPU.LaunchLatency + proxyStartHops*g.networkHop + best
}

// groupedSeconds is the duration of several collectives of one kind issued on
// one communicator between ncclGroupStart and ncclGroupEnd; bytes is their sum.
//
// NCCL's manual (Group Calls) says that they share one launch. The rest is
// assumed, not measured: they share one pipeline fill too, and each further
// operand follows one hop behind the last. NCCL's tuner is more cautious and
// counts a ring's latency once for each operand, so this is optimistic for many
// small operands on a long ring.
func (t Target) groupedSeconds(kind Collective, bytes int64, operands int, p Placement) float64 {
	if operands <= 0 || p.Ranks <= 1 {
		return 0
	}
	return t.CollectiveSeconds(kind, bytes, p) + float64(operands-1)*t.GPU.LinkLatency
}

// use takes the traffic of the direct algorithm; a tree's is much the same.
func (t *Target) use(kind Collective, bytes int64, p Placement) (u perf.Use) {
	if p.Ranks <= 1 {
		return u
	}
	g := t.group(p)
	cards, links := g, g
	cards.linkByte, links.cardByte = 0, 0
	if u.Card = float64(bytes) * cards.direct(kind).perByte; g.ranks > g.nodes {
		u.Link = float64(bytes) * links.direct(kind).perByte
	}
	return u
}

// route is an algorithm's cost before a protocol is chosen.
type route struct {
	linkLatency, networkLatency float64 // seconds in hops along the longest path
	perByte                     float64 // seconds on the busiest link
}

func (r route) seconds(bytes float64, p protocol) float64 {
	latency := p.fillSeconds + r.linkLatency*p.linkFactor + r.networkLatency*p.networkFactor
	return latency + bytes*r.perByte/p.efficiency
}

func (r route) cheapest(bytes float64) float64 {
	return min(r.seconds(bytes, protocolLL), r.seconds(bytes, protocolLL128), r.seconds(bytes, protocolSimple))
}

// group is a placement with the links that join it.
type group struct {
	ranks, nodes float64
	perNode      float64 // rounded down, as the emptiest node has the fewest cards

	linkHop, networkHop float64 // seconds
	linkByte, cardByte  float64 // seconds a byte; cardByte is 0 within one node
}

func (t *Target) group(p Placement) group {
	nodes := min(max(p.Nodes, 1), p.Ranks)
	g := group{
		ranks:    float64(p.Ranks),
		nodes:    float64(nodes),
		perNode:  float64(p.Ranks / nodes),
		linkHop:  t.GPU.LinkLatency,
		linkByte: 1 / t.GPU.LinkBandwidth,
	}
	if nodes > 1 {
		g.networkHop = t.GPU.NetworkLatency
		// A rate of 1 byte a second stands in for no network, to stay finite.
		g.cardByte = 1 / max(t.Network*t.GPU.NetworkEfficiency, 1)
	}
	return g
}

// direct is the algorithm that every kind has: a ring, or plain sends.
func (g *group) direct(kind Collective) route {
	others := (g.ranks - 1) / g.ranks
	switch kind {
	case AllReduce:
		return g.ring(2, 2*others)
	case AllGather, ReduceScatter:
		return g.ring(1, others)
	case Broadcast, Reduce:
		return g.ring(1, 1)
	case AllToAll:
		// Sends to the peers are posted in turn and then overlap.
		// Each card carries what its own rank sends to other nodes.
		remote := 1 - g.perNode/g.ranks
		return route{
			linkLatency:    (g.ranks - 1) * g.linkHop,
			networkLatency: g.networkHop,
			perByte:        max((others+localCopyCost/g.ranks)*g.linkByte, remote*g.cardByte),
		}
	case SendRecv:
		return route{linkLatency: g.linkHop, networkLatency: g.networkHop, perByte: max(g.linkByte, g.cardByte)}
	}
	panic("cost: unknown " + kind.String())
}

// ring passes volume times the buffer over each link, in laps around the group.
// Parallel rings leave a node by different cards, so the cards add up.
func (g *group) ring(laps, volume float64) route {
	return route{
		linkLatency:    laps * (g.ranks - g.nodes) * g.linkHop,
		networkLatency: laps * (g.nodes - 1) * g.networkHop,
		perByte:        max((volume+localCopyCost/g.ranks)*g.linkByte, volume*g.cardByte/g.perNode),
	}
}

// tree reduces along a chain within each node and a tree between them, then
// broadcasts the result back.
func (g *group) tree() route {
	r := g.betweenNodes()
	r.linkLatency = 2 * (g.perNode - 1) * g.linkHop
	r.perByte = max(r.perByte, 2*g.linkByte/treeEfficiency)
	return r
}

// nvls has the NVLink switch reduce and multicast within each node: a rank
// sends it the buffer once, and its own reduced share once more.
func (g *group) nvls(bandwidth float64) route {
	r := g.betweenNodes()
	r.linkLatency = 2 * g.linkHop
	r.perByte = max(r.perByte, (1+1/g.perNode)/bandwidth)
	return r
}

// betweenNodes is an all-reduce up and down a double binary tree of nodes. Two
// nodes send the buffer once each; with more, a node sends it twice.
func (g *group) betweenNodes() route {
	depth := float64(bits.Len(uint(g.nodes) - 1))
	return route{
		networkLatency: 2 * depth * g.networkHop,
		perByte:        min(g.nodes-1, 2) * g.cardByte / g.perNode,
	}
}
