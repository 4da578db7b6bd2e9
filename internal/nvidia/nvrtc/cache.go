package nvrtc

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// cacheEntry is the path of a file that holds a checksum and then a cubin. It
// is empty when the user has no cache folder.
type cacheEntry string

func newCacheEntry(version, options, source string) cacheEntry {
	root, err := os.UserCacheDir()
	if err != nil {
		return ""
	}
	key := sha256.Sum256([]byte(version + "\x00" + options + "\x00" + source))
	return cacheEntry(filepath.Join(root, "lockstep", "kernels", fmt.Sprintf("%x", key)))
}

// load verifies the checksum because the driver can crash on a damaged cubin.
func (e cacheEntry) load() ([]byte, bool) {
	data, err := os.ReadFile(string(e))
	if err != nil || len(data) <= sha256.Size {
		return nil, false
	}
	cubin := data[sha256.Size:]
	sum := sha256.Sum256(cubin)
	return cubin, bytes.Equal(sum[:], data[:sha256.Size])
}

// store renames a finished file into place, so that racing processes see
// either no entry or a whole one.
func (e cacheEntry) store(cubin []byte) error {
	if e == "" {
		return nil
	}
	folder := filepath.Dir(string(e))
	if err := os.MkdirAll(folder, 0o700); err != nil {
		return err
	}
	file, err := os.CreateTemp(folder, "partial-*")
	if err != nil {
		return err
	}
	sum := sha256.Sum256(cubin)
	_, err = file.Write(append(sum[:], cubin...))
	if err = errors.Join(err, file.Close()); err == nil {
		err = os.Rename(file.Name(), string(e))
	}
	if err != nil {
		return errors.Join(err, os.Remove(file.Name()))
	}
	return nil
}
