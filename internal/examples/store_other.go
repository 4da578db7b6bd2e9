//go:build !unix

package examples

import (
	"errors"
	"os"
)

// On these systems each process scans by itself.

const sharedLock, exclusiveLock = 0, 1

func tryLock(*os.File, int) (bool, error) { return false, errors.ErrUnsupported }

func privateFolder() (string, error) { return "", errors.ErrUnsupported }

func fileIdentity(info os.FileInfo) string { return info.Name() }
