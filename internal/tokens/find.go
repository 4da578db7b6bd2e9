package tokens

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// MaxShards bounds the files of one data set, each of which takes one of the process's mappings.
const MaxShards = 20_000

// sampleOrder matches the arrays that Megatron-LM and GPT-NeoX cache beside the data when they first train on it.
// They are integers, often small enough to pass for tokens.
var sampleOrder = regexp.MustCompile(`(_(doc|sample|shuffle)_idx|-(document|sample|shuffle|dataset|dataset_sample)_index)\.npy$`)

// otherColumn matches the arrays that a tokenized data set keeps beside its input_ids.
var otherColumn = regexp.MustCompile(`(?i)(^|[^a-z])(mask|labels|position_ids|token_type_ids)[^a-z]`)

// find lists the files that a path, a folder or a glob stands for, in the order of their names.
func find(name string) ([]string, error) {
	paths, err := expand(name)
	if err != nil {
		return nil, err
	}
	paths = slices.DeleteFunc(paths, func(path string) bool { return sampleOrder.MatchString(filepath.Base(path)) })
	if len(paths) == 0 {
		return nil, fmt.Errorf("%s: holds the order in which Megatron takes its samples, not tokens; give the .bin file", name)
	}
	isOtherColumn := func(path string) bool { return holdsIDs(path) && otherColumn.MatchString(filepath.Base(path)) }
	if i := slices.IndexFunc(paths, isOtherColumn); i >= 0 && slices.ContainsFunc(paths, func(path string) bool { return !isOtherColumn(path) }) {
		return nil, fmt.Errorf("%s: by its name, %s holds a mask, labels or positions and not tokens; give a glob that leaves it out", name, paths[i])
	}
	for i, path := range paths {
		paths[i] = indexedData(path)
	}
	slices.Sort(paths)
	paths = slices.Compact(paths)
	if len(paths) > MaxShards {
		return nil, fmt.Errorf("%s: its %d files are past the limit of %d; join some of them", name, len(paths), MaxShards)
	}
	if i := slices.IndexFunc(paths, func(path string) bool { return holdsIDs(path) != holdsIDs(paths[0]) }); i >= 0 {
		return nil, fmt.Errorf("%s: mixes text with files of token ids: %s and %s", name, paths[0], paths[i])
	}
	return paths, nil
}

func expand(name string) (paths []string, err error) {
	info, err := os.Stat(name)
	switch {
	case err != nil && exists(name+".bin") && exists(name+indexExtension):
		return []string{name + ".bin"}, nil // Megatron names data by the prefix of its two files
	case err != nil && !errors.Is(err, fs.ErrPermission) && strings.ContainsAny(name, "*?["):
		paths, err = filepath.Glob(name)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		} else if len(paths) == 0 {
			return nil, fmt.Errorf("%s: matches no file", name)
		}
		return paths, nil
	case err != nil || !info.IsDir():
		return []string{name}, err
	}
	entries, err := os.ReadDir(name)
	for _, entry := range entries {
		// Hidden files are such things as macOS's ._shard.bin.
		if holdsIDs(entry.Name()) && !entry.IsDir() && !strings.HasPrefix(entry.Name(), ".") {
			paths = append(paths, filepath.Join(name, entry.Name()))
		}
	}
	if err == nil && len(paths) == 0 {
		err = fmt.Errorf("%s: is a directory with no .bin or .npy file of tokens; %s", name, folderAdvice(name, entries))
	}
	return paths, err
}

// folderAdvice says how to name the data in a folder. Its examples are not simply read, since they may be of several splits.
func folderAdvice(folder string, entries []os.DirEntry) string {
	holds := func(extension string) bool {
		return slices.ContainsFunc(entries, func(e os.DirEntry) bool { return hasExtension(e.Name(), extension) })
	}
	for _, extension := range []string{".parquet", ".jsonl"} {
		if holds(extension) {
			return fmt.Sprintf("for its examples, give a glob such as %q", filepath.Join(folder, "*"+extension))
		}
	}
	if holds(arrowExtension) {
		return "for its Arrow data set, " + toParquet
	}
	return fmt.Sprintf("for its texts, give a glob such as %q", filepath.Join(folder, "*.txt"))
}

// indexedData gives the .bin file that Megatron's users mean when they name its index. Any other path stays as it is.
func indexedData(path string) string {
	if data := withExtension(path, ".bin"); hasExtension(path, indexExtension) && exists(data) {
		return data
	}
	return path
}
