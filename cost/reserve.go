package cost

// The device memory that a rank cannot give to its arena. docs/costs.md names the sources.
const (
	// driverBytes is the most by which CUDA's total falls short of nvidia-smi's on the built-in GPUs.
	driverBytes = 768 * mib
	// contextBytes is what a new context takes on an H100.
	contextBytes = 528 * mib
	// codeBytes is assumed for the libraries' kernels, their stacks and the captured graphs.
	codeBytes = 496 * mib

	// A channel's connection holds 9.2 MiB of buffers for NCCL's three protocols, and memory comes in pages of
	// 2 MiB. Within a node the sender adds one page; between nodes it has buffers of its own.
	linkConnectionBytes    = 12 * mib
	networkConnectionBytes = 20 * mib
	// cardChannels is how many channels NCCL opens through one network card.
	cardChannels = 4
	// A send within a node is spread over this many channels, each with its own connection.
	nvlinkSendChannels, pcieSendChannels = 32, 2
	// Sends to other nodes share one pool of buffers for each rank that uses the card.
	sendPoolBytes = 128 * mib
	// NVLS takes buffers on every GPU for each of up to maxNVLSHeads ranks in the node. The figure is that of
	// published logs; NCCL 2.30 takes 32 to 64 MiB.
	nvlsHeadBytes, maxNVLSHeads = 96 * mib, 32
)

// A Communicator is what one rank does with a group of ranks, as far as that decides NCCL's memory.
type Communicator struct {
	Placement
	// Collectives says that it runs any collective but all-to-all, and AllReduces that one is an all-reduce.
	Collectives, AllReduces bool
	// Peers is how many ranks it sends to or receives from: all the others, for an all-to-all.
	Peers int
}

// Reserve is the part of GPU.MemoryBytes that the driver, CUDA and NCCL take from a rank.
func (t Target) Reserve(communicators ...Communicator) int64 {
	bytes := t.ContextReserve() + codeBytes
	for _, c := range communicators {
		bytes += t.GPU.communicatorBytes(c)
	}
	return bytes
}

// ContextReserve is the part of Reserve that is already gone when a new context reports its free memory.
func (Target) ContextReserve() int64 { return driverBytes + contextBytes }

func (g *GPU) communicatorBytes(c Communicator) int64 {
	if c.Ranks <= 1 {
		return 0
	}
	nodes := max(c.Nodes, 1)
	local := (c.Ranks + nodes - 1) / nodes
	// Every communicator may connect a ring. An all-reduce's tree also runs backwards within a node, and has
	// up to three neighbours between nodes.
	linkNeighbours, networkNeighbours := 1, 1
	if c.AllReduces {
		linkNeighbours, networkNeighbours = 2, 3
	}
	bytes := linkNeighbours * g.CommMultiprocessors * linkConnectionBytes
	if local == 1 {
		bytes = networkNeighbours * cardChannels * networkConnectionBytes
	}
	if c.Collectives && local > 1 && g.NVLSBandwidth > 0 {
		bytes += min(local, maxNVLSHeads) * nvlsHeadBytes
	}
	// All peers get the channels of the one that can use the fewest.
	sendChannels := pcieSendChannels
	if nodes > 1 {
		sendChannels = cardChannels
		bytes += min(c.Peers, local) * sendPoolBytes
	} else if g.hasNVLink() {
		sendChannels = nvlinkSendChannels
	}
	return int64(bytes + min(c.Peers, local-1)*sendChannels*linkConnectionBytes)
}
