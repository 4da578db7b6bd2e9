//go:build unix

package examples

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
)

const sharedLock, exclusiveLock = syscall.LOCK_SH, syscall.LOCK_EX

// tryLock takes a lock, or changes the kind of the one that it has. A failure may lose that one.
func tryLock(f *os.File, kind int) (bool, error) {
	err := syscall.Flock(int(f.Fd()), kind|syscall.LOCK_NB)
	if errors.Is(err, syscall.EWOULDBLOCK) {
		return false, nil
	}
	return err == nil, err
}

// privateFolder is a folder in TMPDIR that no other user can read or write.
func privateFolder() (string, error) {
	folder := filepath.Join(os.TempDir(), fmt.Sprint("lockstep-examples-of-", os.Getuid()))
	_ = os.Mkdir(folder, 0o700) // It may be there already.
	info, err := os.Lstat(folder)
	if err != nil {
		return "", err
	}
	if stat, ok := info.Sys().(*syscall.Stat_t); !ok || int(stat.Uid) != os.Getuid() || !info.IsDir() || info.Mode().Perm() != 0o700 {
		return "", os.ErrPermission
	}
	return folder, nil
}

func fileIdentity(info os.FileInfo) string {
	if stat, ok := info.Sys().(*syscall.Stat_t); ok {
		return fmt.Sprint(stat.Dev, stat.Ino)
	}
	return info.Name()
}
