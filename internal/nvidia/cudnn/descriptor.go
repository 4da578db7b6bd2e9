package cudnn

import (
	"errors"
	"fmt"
	"slices"
	"unsafe"
)

// descriptor is a cudnnBackendDescriptor_t.
type descriptor uintptr

// attribute is an array of values to set on a descriptor.
type attribute struct {
	name   attributeName
	kind   valueKind
	count  int64
	values unsafe.Pointer
}

type element interface {
	~bool | ~int32 | ~int64 | ~uintptr
}

func attr[T element](name attributeName, kind valueKind, values ...T) attribute {
	return attribute{name, kind, int64(len(values)), unsafe.Pointer(unsafe.SliceData(values))}
}

func link(name attributeName, targets ...descriptor) attribute {
	return attr(name, valueDescriptor, targets...)
}

// query fills values with an attribute and returns the part that was written.
func query[T element](d descriptor, name attributeName, kind valueKind, values []T) ([]T, error) {
	var count int64
	code := backendGet(d, name, kind, int64(len(values)), &count, unsafe.Pointer(unsafe.SliceData(values)))
	if err := check("cudnnBackendGetAttribute", code); err != nil {
		return nil, err
	}
	return values[:min(int(count), len(values))], nil
}

// arena owns descriptors. They may refer to one another, so all are destroyed
// together, newest first.
type arena []descriptor

func (a *arena) create(kind descriptorKind) (descriptor, error) {
	var d descriptor
	if err := check("cudnnBackendCreateDescriptor", backendCreate(kind, &d)); err != nil {
		return 0, err
	}
	*a = append(*a, d)
	return d, nil
}

// describe returns a finalised descriptor.
func (a *arena) describe(kind descriptorKind, attributes ...attribute) (descriptor, error) {
	d, err := a.create(kind)
	if err != nil {
		return 0, err
	}
	for _, at := range attributes {
		if err := check("cudnnBackendSetAttribute", backendSet(d, at.name, at.kind, at.count, at.values)); err != nil {
			return 0, fmt.Errorf("attribute %d: %w", at.name, err)
		}
	}
	if err := check("cudnnBackendFinalize", backendFinalize(d)); err != nil {
		return 0, fmt.Errorf("descriptor of type %d: %w", kind, err)
	}
	return d, nil
}

func (a *arena) destroy() error {
	var err error
	for _, d := range slices.Backward(*a) {
		err = errors.Join(err, check("cudnnBackendDestroyDescriptor", backendDestroy(d)))
	}
	*a = nil
	return err
}
