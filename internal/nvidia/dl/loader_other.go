//go:build !linux

package dl

import (
	"fmt"
	"runtime"
)

func open(soname string) (uintptr, error) {
	return 0, fmt.Errorf("%s: NVIDIA GPUs are supported on Linux only, not on %s", soname, runtime.GOOS)
}

// No library opens here, so there is never a symbol to look up or register.

func lookup(uintptr, string) uintptr { return 0 }

func register[F any](*F, uintptr) {}

// KeepSignals has nothing to defend against here.
func KeepSignals() (release func()) { return func() {} }
