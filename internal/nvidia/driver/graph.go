package driver

const (
	captureModeRelaxed = 2 // CU_STREAM_CAPTURE_MODE_RELAXED
	useNodePriority    = 8 // CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY
)

// Graph is a CUgraph: captured work.
type Graph uintptr

// GraphExec is a CUgraphExec: a graph made ready to launch.
type GraphExec uintptr

// BeginCapture makes the stream record work instead of running it. The mode is
// relaxed, because libraries enqueue and allocate from threads of their own.
func (s Stream) BeginCapture() error {
	return call("cuStreamBeginCapture", func() result { return cuStreamBeginCapture(s, captureModeRelaxed) })
}

// EndCapture returns the work recorded since BeginCapture. It must be called
// even after a failure, to make the stream usable again.
func (s Stream) EndCapture() (Graph, error) {
	return fetch("cuStreamEndCapture", func(g *Graph) result { return cuStreamEndCapture(s, g) })
}

// Instantiate prepares the graph for launching. The result outlives the graph,
// and its kernels keep the priorities of the streams that they were captured on.
func (g Graph) Instantiate() (GraphExec, error) {
	return fetch("cuGraphInstantiateWithFlags", func(e *GraphExec) result {
		return cuGraphInstantiateWithFlags(e, g, useNodePriority)
	})
}

// Destroy releases the graph.
func (g Graph) Destroy() error {
	return call("cuGraphDestroy", func() result { return cuGraphDestroy(g) })
}

// Launch enqueues the graph's work.
func (e GraphExec) Launch(stream Stream) error {
	return call("cuGraphLaunch", func() result { return cuGraphLaunch(e, stream) })
}

// Destroy releases the executable graph.
func (e GraphExec) Destroy() error {
	return call("cuGraphExecDestroy", func() result { return cuGraphExecDestroy(e) })
}
