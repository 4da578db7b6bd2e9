package nccl

import (
	"cmp"
	"fmt"
)

// Version is a release of NCCL.
type Version struct{ Major, Minor, Patch int }

// LibraryVersion loads NCCL and returns its version. It needs no GPU.
func LibraryVersion() (Version, error) {
	if err := library.Load(); err != nil {
		return Version{}, err
	}
	var code int32
	err := check("ncclGetVersion", ncclGetVersion(&code))
	return parseVersion(int(code)), err
}

func parseVersion(code int) Version {
	majorUnit := 10000
	if code < majorUnit { // before 2.9
		majorUnit = 1000
	}
	return Version{code / majorUnit, code % majorUnit / 100, code % 100}
}

// String formats the version like 2.28.3.
func (v Version) String() string {
	return fmt.Sprintf("%d.%d.%d", v.Major, v.Minor, v.Patch)
}

// HasImplicitLaunchOrder reports whether this release honours
// NCCL_LAUNCH_ORDER_IMPLICIT=1, which lets several communicators work at once
// provided that all ranks issue their operations in the same order.
func (v Version) HasImplicitLaunchOrder() bool {
	return !v.before(Version{2, 26, 0})
}

func (v Version) before(other Version) bool {
	return cmp.Or(v.Major-other.Major, v.Minor-other.Minor, v.Patch-other.Patch) < 0
}
