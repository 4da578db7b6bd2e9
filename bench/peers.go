package main

import (
	"context"
	"embed"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

//go:embed peers/*.py
var peerScripts embed.FS

// skipped is the row of a peer whose modules the interpreter lacks, or nil if it has them.
func (b bench) skipped(ctx context.Context, peer string, modules ...string) row {
	// Finding a module is not importing it: a broken installation should fail, not skip.
	const findAll = "import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))"
	if _, err := runCold(ctx, b.python, append([]string{"-c", findAll}, modules...)...); err == nil {
		return nil
	}
	return row{peer, fmt.Sprintf("skipped: set PYTHON to an interpreter that has %s", strings.Join(modules, " and "))}
}

// runPeer runs an embedded script and decodes the JSON that it ends with.
func (b bench) runPeer(ctx context.Context, result any, script string, args ...string) error {
	folder, err := os.MkdirTemp("", "lockstep-bench")
	if err != nil {
		return err
	}
	defer os.RemoveAll(folder)
	if err := os.CopyFS(folder, peerScripts); err != nil {
		return err
	}
	done, err := runCold(ctx, b.python, append([]string{filepath.Join(folder, "peers", script)}, args...)...)
	if err != nil {
		return err
	}
	return done.decodeLast(result)
}
