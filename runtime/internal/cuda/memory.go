package cuda

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"sync/atomic"

	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/nvidia/dl"
	"github.com/lockstep-ml/lockstep/internal/nvidia/driver"
	"github.com/lockstep-ml/lockstep/internal/units"
)

// stagingBytes of pinned memory hold many steps' worth of batches.
const stagingBytes = 4 << 20

// memory maps the arena's offsets to the device.
type memory struct {
	arena    uintptr
	borrowed []borrowed
	loans    lir.Loans
	lent     []uintptr     // by loan
	held     []*allocation // the arena, and those that the loans may lie in

	staging driver.HostMemory
	staged  int // bytes that copies may still be reading
}

// borrowed is a span whose place the caller's memory takes.
type borrowed struct {
	lir.Span
	address uintptr
}

// An allocation is freed when the last rank that uses it is closed.
type allocation struct {
	address uintptr
	users   atomic.Int64
}

func (r *Rank) hold(a *allocation) {
	a.users.Add(1)
	r.memory.held = append(r.memory.held, a)
	r.owned.add(func() error {
		if a.users.Add(-1) > 0 {
			return nil
		}
		return driver.Free(a.address)
	})
}

// FreeMemory is the bytes that are free on the GPU that Open would use, once it has a context.
func FreeMemory(o Options) (free int64, err error) {
	defer dl.KeepSignals()()
	g, err := openGPU(o)
	if err != nil {
		return 0, err
	}
	g.capturing.Lock()
	defer g.capturing.Unlock()
	err = g.do(func() (err error) {
		free, _, err = driver.MemoryInfo()
		return err
	})
	return free, err
}

// IsOutOfMemory reports whether CUDA or one of the libraries found no device memory. They say so only in words.
func IsOutOfMemory(err error) bool { return outOfMemory.MatchString(err.Error()) }

var outOfMemory = regexp.MustCompile(`(?i)out of memory|Failed to CUDA c?alloc|STATUS_ALLOC_FAILED|DEVICE_ALLOCATION_FAILED|resource allocation failed`)

func (r *Rank) arenaBytes() int64 { return r.program.ArenaBytes - r.memory.loans.Saved() }

func (r *Rank) allocate() (err error) {
	m := &r.memory
	m.arena, err = driver.Alloc(max(r.arenaBytes(), 1))
	if errors.Is(err, driver.ErrOutOfMemory) {
		free, total, infoErr := driver.MemoryInfo()
		return errors.Join(infoErr, fmt.Errorf("%w: the program needs %s, and the GPU has %s free of %s",
			driver.ErrOutOfMemory, units.Bytes(r.arenaBytes()), units.Bytes(free), units.Bytes(total)))
	} else if err != nil {
		return err
	}
	r.hold(&allocation{address: m.arena})
	if lender := r.options.Lender; lender != nil {
		for _, a := range lender.memory.held {
			r.hold(a)
		}
		for _, loan := range m.loans {
			m.lent = append(m.lent, lender.memory.address(loan.From))
		}
	}
	for _, t := range r.program.Tensors {
		if address, ok := r.options.Memory[t.Name]; ok {
			m.borrowed = append(m.borrowed, borrowed{t.Span, address})
		}
	}
	if m.staging, err = driver.AllocHost(stagingBytes); err != nil {
		return err
	}
	r.owned.add(m.staging.Free)
	return nil
}

func (m *memory) address(offset int64) uintptr {
	for _, b := range m.borrowed {
		if b.Offset <= offset && offset < b.End() {
			return b.address + uintptr(offset-b.Offset)
		}
	}
	loan, at := m.loans.Locate(offset)
	if loan >= 0 {
		return m.lent[loan] + uintptr(at)
	}
	return m.arena + uintptr(at)
}

// locate returns a copy of the instruction with device addresses for offsets.
func (m *memory) locate(in *lir.Instr) *lir.Instr {
	located := *in
	located.In, located.Out = slices.Clone(in.In), slices.Clone(in.Out)
	for _, operands := range [][]lir.Operand{located.In, located.Out} {
		for i := range operands {
			operands[i].Offset = int64(m.address(operands[i].Offset))
		}
	}
	_, at := m.loans.Locate(in.Scratch.Offset)
	located.Scratch.Offset = int64(m.arena) + at
	return &located
}

func (r *Rank) checkRange(offset int64, data []byte) error {
	end := offset + int64(len(data))
	if offset < 0 || offset > r.program.ArenaBytes || end > r.program.ArenaBytes {
		return fmt.Errorf("%d bytes at offset %d lie outside the arena of %d", len(data), offset, r.program.ArenaBytes)
	}
	for _, b := range r.memory.borrowed {
		if offset < b.End() && end > b.Offset && (offset < b.Offset || end > b.End()) {
			return fmt.Errorf("%d bytes at offset %d lie partly in the caller's memory", len(data), offset)
		}
	}
	return nil
}

// Write copies data into the arena. Small data does not wait for earlier work.
func (r *Rank) Write(offset int64, data []byte) error {
	if err := r.checkRange(offset, data); err != nil || len(data) == 0 {
		return err
	}
	m := &r.memory
	return r.run(func() error {
		// A copy from Go memory waits for the stream, and would never notice that a peer has died.
		if len(data) > stagingBytes-m.staged {
			if err := r.drain(context.Background()); err != nil {
				return err
			}
		}
		if len(data) > stagingBytes {
			return r.compute().CopyToDevice(m.address(offset), data)
		}
		pinned := m.staging.Bytes[m.staged:][:len(data)]
		m.staged += copy(pinned, data)
		send := func(context.Context) error { return r.compute().CopyToDevice(m.address(offset), pinned) }
		if r.progress.pending() == nil { // then no peer can hold it up
			return send(context.Background())
		}
		return r.watched(context.Background(), send)
	})
}

// Read waits for earlier work, and fills data from the arena.
func (r *Rank) Read(offset int64, data []byte) error {
	if err := r.checkRange(offset, data); err != nil || len(data) == 0 {
		return err
	}
	return r.run(func() error {
		if err := r.drain(context.Background()); err != nil {
			return err
		}
		if err := r.compute().CopyToHost(data, r.memory.address(offset)); err != nil {
			return err
		}
		return r.compute().Synchronize() // in case the caller has pinned data, which makes the copy asynchronous
	})
}

// AllocHost gives pinned memory, into which Read is several times as fast. It lasts until Close.
func (r *Rank) AllocHost(bytes int64) (pinned []byte, err error) {
	r.capturing.Lock()
	defer r.capturing.Unlock()
	err = r.do(func() (err error) {
		var free func() error
		if pinned, free, err = driver.AllocPinned(bytes); err == nil {
			r.owned.add(free)
		}
		return err
	})
	return pinned, err
}
