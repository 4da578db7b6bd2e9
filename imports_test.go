package lockstep_test

import (
	"go/build"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/lockstep-ml/lockstep"

// Anything may import these, and they import only one another.
var leafPackages = []string{"internal/units", "internal/textfile", "internal/hfconfig", "internal/safetensors", "internal/tokens",
	"internal/examples", "internal/tensorboard"}

// mayImport gives, for each part of the tree, the other parts that it may import.
var mayImport = map[string][]string{
	"internal/ir":        {"internal/pipeline"},
	"internal/element":   {"internal/ir"},
	"internal/pipeline":  nil,
	"internal/kernels":   {"internal/ir", "internal/element", "internal/lir"},
	"cost":               {"graph", "internal/ir", "internal/lir", "internal/kernels", "internal/perf"},
	"internal/torchcost": {"internal/ir", "cost", "internal/perf"},
	"internal/nvidia":    nil,
	"runtime/nccl":       {"internal/nvidia"},
	"graph":              {"internal/ir", "internal/element", "internal/pipeline"},
	"nn":                 {"graph"},
	"passes":             {"graph", "internal/ir", "internal/kernels", "internal/element", "cost"},
	"internal/lir":       {"internal/ir"},
	"lower":              {"graph", "cost", "passes", "internal/ir", "internal/kernels", "internal/lir"},
	"fake":               {"internal/ir", "internal/kernels", "cost", "internal/lir", "lower", "internal/backend", "internal/fault", "internal/perf"},
	"internal/compile":   {"internal/ir", "internal/kernels", "cost", "passes", "internal/lir", "lower", "fake"},
	"internal/plan":      {"internal/ir", "internal/pipeline", "cost", "passes", "internal/lir", "lower", "fake"},
	"internal/captured":  {"internal/ir", "cost", "internal/lir", "internal/torchcost", "fake", "internal/fault", "internal/perf"},
	"internal/report":    {"internal/ir", "internal/captured", "cost", "internal/lir", "lower", "fake", "internal/perf"},
	"internal/calibrate": {"graph", "internal/ir", "internal/kernels", "internal/perf", "cost", "internal/lir", "lower", "fake", "internal/compile", "runtime"},
	"internal/pricing":   {"internal/ir", "internal/lir", "internal/kernels", "cost"},
	"internal/fault":     {"internal/ir"},
	"internal/perf":      {"internal/ir", "internal/lir"},
	"internal/backend":   {"internal/ir", "internal/lir"},
	"internal/cluster":   {"internal/ir", "internal/backend"},
	"internal/machine":   {"internal/nvidia", "runtime/nccl"},
	"runtime": {"graph", "cost", "lower", "fake", "internal/ir", "internal/element", "internal/lir", "internal/kernels", "internal/pricing",
		"internal/backend", "internal/cluster", "internal/machine", "internal/nvidia"},
	"internal/frameworks": {".", "graph", "nn", "internal/ir", "internal/pipeline"},
	"interop":             {".", "graph", "nn", "internal/captured"},
	"examples":            {"cost", "passes", "lower", "fake", "runtime", ".", "graph", "nn", "interop"},
	"bench":               {".", "graph", "nn"},
}

func within(path string, parts ...string) bool {
	return slices.ContainsFunc(parts, func(part string) bool { return path == part || strings.HasPrefix(path, part+"/") })
}

func TestImportsRunOneWay(t *testing.T) {
	context := build.Default
	context.BuildTags = []string{"cuda"}
	checked := 0
	require.NoError(t, filepath.WalkDir(".", func(folder string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return err
		}
		if folder = filepath.ToSlash(folder); folder != "." && (strings.HasPrefix(entry.Name(), ".") || entry.Name() == "testdata") {
			return fs.SkipDir
		}
		pkg, err := context.ImportDir(folder, 0)
		if err != nil {
			return nil // no Go files
		}
		allowed, ruled := leafPackages, within(folder, leafPackages...)
		for part, others := range mayImport {
			if within(folder, part) {
				allowed, ruled = slices.Concat(allowed, others, []string{part}), true
			}
		}
		for _, imported := range pkg.Imports {
			if path, ours := strings.CutPrefix(imported+"/", module+"/"); ours && ruled {
				checked++
				assert.True(t, within(filepath.ToSlash(filepath.Clean(path)), allowed...), "%s imports %s", folder, imported)
			}
		}
		return nil
	}))
	require.Greater(t, checked, len(mayImport))
}
