// Package textfile reads text files as UTF-8, however an editor or a shell saved them.
package textfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"syscall"

	"github.com/lockstep-ml/lockstep/internal/units"
)

// ErrTooLarge is matched by the error for a file over the caller's limit.
var ErrTooLarge = errors.New("file too large")

// Read returns the file at path as [Decode] does. It refuses a directory, and any file, pipe or
// device that holds more than limit bytes before decoding. Errors name the path.
func Read(path string, limit int64) ([]byte, error) {
	data, err := readBounded(path, limit)
	if err == nil {
		data, err = Decode(data)
	}
	if err != nil {
		if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
			err = pathErr.Err
		}
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return data, nil
}

func readBounded(path string, limit int64) ([]byte, error) {
	// A blocking open of a named pipe that nobody writes to would never return.
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()

	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if info.IsDir() {
		return nil, errors.New("is a directory, not a text file")
	}
	tooLarge := fmt.Errorf("%w: the limit is %s", ErrTooLarge, units.Bytes(limit))
	if info.Size() > limit {
		return nil, tooLarge
	}

	// Pipes and devices report no size, so the read itself is bounded too.
	var content bytes.Buffer
	content.Grow(int(info.Size()) + bytes.MinRead)
	n, err := content.ReadFrom(io.LimitReader(file, min(limit, math.MaxInt64-1)+1))
	if err != nil {
		return nil, err
	}
	if n > limit {
		return nil, tooLarge
	}
	return content.Bytes(), nil
}
