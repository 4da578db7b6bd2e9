package driver

import (
	"fmt"

	"github.com/lockstep-ml/lockstep/internal/nvidia/dl"
)

// Values of CUdevice_attribute.
const (
	attributeMultiprocessorCount     = 16
	attributeComputeCapabilityMajor  = 75
	attributeComputeCapabilityMinor  = 76
	attributeSharedPerMultiprocessor = 81
)

// Device is a CUdevice.
type Device int32

// Context is a CUcontext. Zero is no context.
type Context uintptr

// DeviceCount returns the number of visible GPUs, without creating a context.
// With no working driver it returns 0 and the reason.
func DeviceCount() (int, error) {
	count, err := fetch("cuDeviceGetCount", func(n *int32) result { return cuDeviceGetCount(n) })
	if hasCode(err, noDevice) {
		return 0, nil
	}
	return int(count), err
}

// GetDevice returns the visible GPU with the given ordinal.
func GetDevice(ordinal int) (Device, error) {
	return fetch("cuDeviceGet", func(d *Device) result { return cuDeviceGet(d, int32(ordinal)) })
}

// Name returns the device's product name.
func (d Device) Name() (string, error) {
	name := make([]byte, 256)
	err := call("cuDeviceGetName", func() result { return cuDeviceGetName(name, int32(len(name)), d) })
	return dl.CString(name), err
}

// UUID identifies the device, or its MIG instance, as nvidia-smi writes it.
func (d Device) UUID() (string, error) {
	id, err := fetch("cuDeviceGetUuid", func(id *[16]byte) result { return cuDeviceGetUUID(id, d) })
	return fmt.Sprintf("GPU-%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:]), err
}

// CanAccessPeer reports whether the device can address another's memory.
func (d Device) CanAccessPeer(peer Device) (bool, error) {
	can, err := fetch("cuDeviceCanAccessPeer", func(can *int32) result { return cuDeviceCanAccessPeer(can, d, peer) })
	return can != 0, err
}

// TotalMemory returns the size of the device's memory in bytes.
func (d Device) TotalMemory() (int64, error) {
	return fetch("cuDeviceTotalMem", func(bytes *int64) result { return cuDeviceTotalMem(bytes, d) })
}

// ComputeCapability returns the device's architecture, such as 9, 0.
func (d Device) ComputeCapability() (major, minor int, err error) {
	if major, err = d.attribute(attributeComputeCapabilityMajor); err != nil {
		return 0, 0, err
	}
	minor, err = d.attribute(attributeComputeCapabilityMinor)
	return major, minor, err
}

// Multiprocessors returns the number of streaming multiprocessors.
func (d Device) Multiprocessors() (int, error) {
	return d.attribute(attributeMultiprocessorCount)
}

// SharedMemory returns the bytes of shared memory in one multiprocessor.
func (d Device) SharedMemory() (int, error) {
	return d.attribute(attributeSharedPerMultiprocessor)
}

func (d Device) attribute(attribute int32) (int, error) {
	value, err := fetch("cuDeviceGetAttribute", func(v *int32) result { return cuDeviceGetAttribute(v, attribute, d) })
	return int(value), err
}

// RetainPrimaryContext returns the context that NVIDIA's libraries share for
// this device. It does not make the context current.
func (d Device) RetainPrimaryContext() (Context, error) {
	return fetch("cuDevicePrimaryCtxRetain", func(c *Context) result { return cuDevicePrimaryCtxRetain(c, d) })
}

// CurrentContext returns the calling thread's context, or zero.
func CurrentContext() (Context, error) {
	return fetch("cuCtxGetCurrent", func(c *Context) result { return cuCtxGetCurrent(c) })
}

// SetCurrent binds a context to the calling thread; zero unbinds it.
func SetCurrent(context Context) error {
	return call("cuCtxSetCurrent", func() result { return cuCtxSetCurrent(context) })
}

// CurrentDevice returns the device of the calling thread's context.
func CurrentDevice() (Device, error) {
	return fetch("cuCtxGetDevice", func(d *Device) result { return cuCtxGetDevice(d) })
}
