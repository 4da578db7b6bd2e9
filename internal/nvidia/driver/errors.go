package driver

import (
	"errors"
	"fmt"
	"unsafe"
)

type callError struct {
	call string
	code result
}

func check(call string, code result) error {
	if code == success {
		return nil
	}
	return &callError{call, code}
}

func (e *callError) Error() string {
	var name, text *byte
	if cuGetErrorName(e.code, &name) != success || cuGetErrorString(e.code, &text) != success {
		return fmt.Sprintf("%s: CUDA error %d", e.call, e.code)
	}
	return fmt.Sprintf("%s: %s (%s)", e.call, goString(text), goString(name))
}

func (e *callError) Is(target error) bool {
	return target == ErrOutOfMemory && e.code == outOfMemory
}

func hasCode(err error, code result) bool {
	failure, ok := errors.AsType[*callError](err)
	return ok && failure.code == code
}

func goString(text *byte) string {
	length := 0
	for *(*byte)(unsafe.Add(unsafe.Pointer(text), length)) != 0 {
		length++
	}
	return string(unsafe.Slice(text, length))
}
