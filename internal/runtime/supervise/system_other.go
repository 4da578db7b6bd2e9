//go:build !linux

package supervise

import (
	"os"
	"os/signal"
	"syscall"
)

// StatusSignal asks a rank to print where all ranks stand. It is nil on systems that have none.
var StatusSignal os.Signal

func attributes() *syscall.SysProcAttr { return nil }

func signalGroup(leader *os.Process, sig os.Signal) {
	_ = leader.Signal(sig) // it may have ended
}

func notify() (signals chan os.Signal, stop func()) {
	signals = make(chan os.Signal, 4)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	return signals, func() { signal.Stop(signals) }
}

func ends(os.Signal) bool { return true }
