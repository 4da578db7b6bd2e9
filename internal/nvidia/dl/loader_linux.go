package dl

import (
	"runtime"

	"github.com/ebitengine/purego"
)

func open(soname string) (uintptr, error) {
	// dlerror's message belongs to the thread that failed.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return purego.Dlopen(soname, purego.RTLD_NOW|purego.RTLD_LOCAL)
}

// lookup returns 0 for a symbol that the library lacks.
func lookup(handle uintptr, name string) uintptr {
	address, err := purego.Dlsym(handle, name)
	if err != nil {
		return 0
	}
	return address
}

func register[F any](fn *F, address uintptr) {
	purego.RegisterFunc(fn, address)
}
