package cuda

import (
	"errors"
	"fmt"
	"runtime"
	"sync"

	"github.com/lockstep-ml/lockstep/internal/kernels"
	"github.com/lockstep-ml/lockstep/internal/nvidia/driver"
)

// A Device is a visible GPU.
type Device struct {
	Name            string
	MemoryBytes     int64
	Multiprocessors int
	// Capability is the architecture, such as 90 for 9.0.
	Capability int
}

// Devices lists the visible GPUs by ordinal, without creating a context.
func Devices() ([]Device, error) {
	count, err := driver.DeviceCount()
	if err != nil {
		return nil, err
	}
	devices := make([]Device, count)
	for i := range devices {
		device, err := driver.GetDevice(i)
		if err != nil {
			return nil, err
		}
		if devices[i].Name, err = device.Name(); err != nil {
			return nil, err
		}
		if devices[i].MemoryBytes, err = device.TotalMemory(); err != nil {
			return nil, err
		}
		if devices[i].Multiprocessors, err = device.Multiprocessors(); err != nil {
			return nil, err
		}
		major, minor, err := device.ComputeCapability()
		if err != nil {
			return nil, err
		}
		devices[i].Capability = 10*major + minor
	}
	return devices, nil
}

// A gpu is a context and what kernels need to know of its device.
type gpu struct {
	context       driver.Context
	name          string
	major, minor  int
	launchesEarly bool
	target        kernels.Target
	// capturing is shared by the context's ranks. Closing a library's handle synchronises the whole
	// context, which would ruin another rank's capture.
	capturing *sync.Mutex
}

var captureLocks memo[driver.Context, *sync.Mutex]

func openGPU(o Options) (gpu, error) {
	g := gpu{context: driver.Context(o.Context), target: kernels.Target{Rank: o.Rank}}
	if g.context == 0 {
		var err error
		if g.context, err = primaryContext(o.Device); err != nil {
			return g, err
		}
	}
	g.capturing, _ = captureLocks.get(g.context, func() (*sync.Mutex, error) { return new(sync.Mutex), nil })
	err := g.do(func() error {
		device, err := driver.CurrentDevice()
		if err != nil {
			return err
		}
		if g.name, err = device.Name(); err != nil {
			return err
		}
		if g.major, g.minor, err = device.ComputeCapability(); err != nil {
			return err
		}
		g.target.Capability = kernels.Capability(10*g.major + g.minor)
		if g.launchesEarly, err = device.CanLaunchEarly(); err != nil {
			return err
		}
		if g.target.Multiprocessors, err = device.Multiprocessors(); err != nil {
			return err
		}
		g.target.SharedBytes, err = device.SharedMemory()
		return err
	})
	return g, err
}

// primaryContext is never released, because NVIDIA's libraries keep state in it until the process ends.
func primaryContext(ordinal int) (driver.Context, error) {
	count, err := driver.DeviceCount()
	if err != nil {
		return 0, err
	}
	if ordinal < 0 || ordinal >= count {
		return 0, fmt.Errorf("there is no GPU %d: the driver sees %d", ordinal, count)
	}
	device, err := driver.GetDevice(ordinal)
	if err != nil {
		return 0, err
	}
	return device.RetainPrimaryContext()
}

// do runs f with the context current, and leaves the thread as it found it.
func (g gpu) do(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	previous, err := driver.CurrentContext()
	if err != nil {
		return err
	}
	if err := driver.SetCurrent(g.context); err != nil {
		return err
	}
	err = f()
	return errors.Join(err, driver.SetCurrent(previous))
}
