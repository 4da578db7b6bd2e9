package graph

import (
	"path"
	"reflect"
	"runtime"
	"strconv"
	"strings"
	"sync"
)

// A frame is a place in a Go program.
type frame struct {
	function string
	position string // the file with its folder, and the line
	ours     bool
}

var (
	frames   sync.Map // by program counter
	helpers  sync.Map // the names of the functions that called Helper
	ownScope = reflect.TypeFor[Builder]().PkgPath() + "."
)

func frameAt(pc uintptr) *frame {
	if known, ok := frames.Load(pc); ok {
		return known.(*frame)
	}
	f, _ := runtime.CallersFrames([]uintptr{pc}).Next()
	file := path.Join(path.Base(path.Dir(f.File)), path.Base(f.File))
	found := &frame{f.Function, file + ":" + strconv.Itoa(f.Line), strings.HasPrefix(f.Function, ownScope)}
	frames.Store(pc, found)
	return found
}

// Helper marks the calling function as a building block: its ops are reported at its caller's line.
func (b *Builder) Helper() {
	var pc [1]uintptr
	runtime.Callers(2, pc[:])
	helpers.LoadOrStore(frameAt(pc[0]).function, true)
}

// callerPosition is the innermost line that is neither in this package nor in a helper.
func callerPosition() string {
	// Unwinding is most of what tracing costs, so it goes a few frames at a time.
	var pcs [4]uintptr
	for skip := 3; ; skip += len(pcs) {
		n := runtime.Callers(skip, pcs[:])
		for _, pc := range pcs[:n] {
			if f := frameAt(pc); !f.ours {
				if _, helper := helpers.Load(f.function); !helper {
					return f.position
				}
			}
		}
		if n < len(pcs) {
			return ""
		}
	}
}
