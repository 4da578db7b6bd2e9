// Package cu runs Lockstep programs in the context, on the streams and in the device memory of a
// program that uses gorgonia.org/cu. Nothing is copied.
//
// It needs the build tag cuda, cgo, and the headers of CUDA 12: gorgonia.org/cu does not compile
// against those of CUDA 13, though the binary runs on a CUDA 13 driver. With a toolkit in $CUDA:
//
//	CGO_CFLAGS=-I$CUDA/include CGO_LDFLAGS=-L$CUDA/lib64/stubs go build -tags cuda
//
// A binary that imports gorgonia.org/cu exits at start on a machine with no GPU. One that also imports
// gorgonia.org/gorgonia, which reads the same tag, needs the headers of cuBLAS and cuDNN too.
package cu
