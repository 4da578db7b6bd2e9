//go:build cuda

package cu

import (
	"reflect"

	"gorgonia.org/cu"

	"github.com/lockstep-ml/lockstep"
)

// Resources are what the caller lends to a session. They stay the caller's, to be released after
// the session is closed. lockstep.GPUOptions gives the rules for each.
type Resources struct {
	// Device is the GPU that Context is on.
	Device cu.Device
	// Context is zero for the device's primary context.
	Context cu.CUContext
	// Streams are by name. A step is ordered on "compute"; the rest are those of graph.Builder.OnStream.
	Streams map[string]cu.Stream
	// Memory holds inputs, states and outputs, by name.
	Memory map[string]cu.DevicePtr
}

// Options gives the resources as lockstep.RunOptions takes them.
func (r Resources) Options() lockstep.GPUOptions {
	o := lockstep.GPUOptions{
		Device: int(r.Device), Context: handle(r.Context), Streams: map[string]uintptr{}, Memory: map[string]uintptr{},
	}
	for name, stream := range r.Streams {
		o.Streams[name] = handle(stream)
	}
	for name, address := range r.Memory {
		o.Memory[name] = uintptr(address)
	}
	return o
}

// handle reads the driver's pointer, which cu keeps in an unexported field.
func handle[T cu.CUContext | cu.Stream](wrapper T) uintptr {
	return reflect.ValueOf(wrapper).Field(0).Pointer()
}
