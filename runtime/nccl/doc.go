// Package nccl runs collective operations between NVIDIA GPUs.
//
// It loads libnccl.so.2 (2.18.1 or later) at run time, needs no cgo, and works
// with any CUDA binding: buffers are device addresses and streams are CUstream
// handles, both as plain integers.
//
// One rank calls [NewUniqueID] and sends the id to the others, by any means.
// Every rank then makes its GPU's context current, on a goroutine locked to its
// thread, and connects:
//
//	comm, err := nccl.Connect(ctx, id, size, rank)
//	if err != nil {
//		return err
//	}
//	defer comm.Close()
//	err = comm.AllReduce(stream, gradients, gradients, count, nccl.Float32, nccl.Sum)
//
// An operation returns once its work is on the stream that it was given, so
// events and kernels enqueued afterwards follow it. It does not wait for the
// work to finish, which never happens if a peer has died: poll the stream and
// [Comm.Err] rather than synchronise, and call [Comm.Abort] to give up.
//
// Counts are in elements, and ranks are those of the communicator. NCCL does not
// compare arguments across ranks: all must issue matching operations in the
// same order.
package nccl
