//go:build !linux

package driver

// AllocPinned reserves pinned memory for copies.
func AllocPinned(bytes int64) (memory []byte, free func() error, err error) {
	pinned, err := AllocHost(bytes)
	return pinned.Bytes, pinned.Free, err
}
