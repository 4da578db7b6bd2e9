package nccl

import (
	"context"
	"errors"
	"fmt"
	"runtime"
)

// AllReduce reduces count elements over all ranks into every rank's recv. It
// works in place when send equals recv.
func (c *Comm) AllReduce(stream Stream, send, recv uintptr, count int64, t DataType, op Op) error {
	return c.enqueue("ncclAllReduce", count, t, func(handle uintptr) result {
		return ncclAllReduce(send, recv, count, t, op, handle, stream)
	})
}

// AllGather joins count elements from each rank, in rank order, in every rank's
// recv. It works in place when send is this rank's part of recv.
func (c *Comm) AllGather(stream Stream, send, recv uintptr, count int64, t DataType) error {
	return c.enqueue("ncclAllGather", count, t, func(handle uintptr) result {
		return ncclAllGather(send, recv, count, t, handle, stream)
	})
}

// ReduceScatter reduces send, which has one part of count elements per rank,
// and leaves part i in rank i's recv. It works in place when recv is this
// rank's part of send.
func (c *Comm) ReduceScatter(stream Stream, send, recv uintptr, count int64, t DataType, op Op) error {
	return c.enqueue("ncclReduceScatter", count, t, func(handle uintptr) result {
		return ncclReduceScatter(send, recv, count, t, op, handle, stream)
	})
}

// AllToAll sends part j of rank i's send to part i of rank j's recv, where each
// part has count elements. The buffers must not overlap.
func (c *Comm) AllToAll(stream Stream, send, recv uintptr, count int64, t DataType) error {
	return c.Group(func() error {
		for peer := range c.size {
			offset := uintptr(int64(peer) * count * t.size())
			if err := c.Send(stream, send+offset, count, t, peer); err != nil {
				return err
			}
			if err := c.Recv(stream, recv+offset, count, t, peer); err != nil {
				return err
			}
		}
		return nil
	})
}

// Broadcast copies count elements from root's send to every rank's recv. It
// works in place when send equals recv.
func (c *Comm) Broadcast(stream Stream, send, recv uintptr, count int64, t DataType, root int) error {
	return c.enqueue("ncclBroadcast", count, t, func(handle uintptr) result {
		return ncclBroadcast(send, recv, count, t, int32(root), handle, stream)
	})
}

// Reduce reduces count elements over all ranks into root's recv. It works in
// place when send equals recv.
func (c *Comm) Reduce(stream Stream, send, recv uintptr, count int64, t DataType, op Op, root int) error {
	return c.enqueue("ncclReduce", count, t, func(handle uintptr) result {
		return ncclReduce(send, recv, count, t, op, int32(root), handle, stream)
	})
}

// Send sends count elements to a matching Recv on peer. Sends and receives that
// depend on each other's progress must share a Group.
func (c *Comm) Send(stream Stream, send uintptr, count int64, t DataType, peer int) error {
	return c.enqueue("ncclSend", count, t, func(handle uintptr) result {
		return ncclSend(send, count, t, int32(peer), handle, stream)
	})
}

// Recv receives count elements from a matching Send on peer.
func (c *Comm) Recv(stream Stream, recv uintptr, count int64, t DataType, peer int) error {
	return c.enqueue("ncclRecv", count, t, func(handle uintptr) result {
		return ncclRecv(recv, count, t, int32(peer), handle, stream)
	})
}

func (c *Comm) enqueue(name string, count int64, t DataType, f func(handle uintptr) result) error {
	switch {
	case count < 0:
		return fmt.Errorf("%s: negative count %d", name, count)
	case t.size() == 0:
		return fmt.Errorf("%s: unknown data type %d", name, t)
	}
	return c.issue(name, f)
}

// Group launches the operations that f issues as one, so that they progress
// together. They reach their streams only when the outermost Group returns.
// f must use no other communicator and no other goroutine. NCCL cannot take
// operations back: if f fails, those it has issued may still be launched.
func (c *Comm) Group(f func() error) error {
	if c.inGroup {
		return f()
	}
	// NCCL keeps an open group in thread-local state.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	launched, err := c.collect(f)
	if !launched {
		return err
	}
	return errors.Join(err, c.await(context.Background(), "ncclGroupEnd"))
}

// collect runs f inside a group, which it ends even if f panics.
func (c *Comm) collect(f func() error) (launched bool, err error) {
	c.openGroup.Lock()
	defer c.openGroup.Unlock()
	if err := c.call("ncclGroupStart", func(uintptr) result { return ncclGroupStart() }); err != nil {
		return false, err
	}
	c.inGroup = true
	defer func() {
		c.inGroup = false
		endErr := c.call("ncclGroupEnd", func(uintptr) result { return ncclGroupEnd() })
		launched, err = endErr == nil, errors.Join(err, endErr)
	}()
	return false, f()
}
