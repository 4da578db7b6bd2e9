package nn

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// companions are the files beside the weights that serving a model needs. generation_config.json has the tokens that
// end a generation, which config.json often lacks.
var companions = []string{
	"generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tiktoken.model", "tekken.json",
	"special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json",
}

// namedTemplates matches the chat templates that a tokenizer has beside its default, such as one for tool use.
const namedTemplates = "additional_chat_templates/*.jinja"

// maxCompanionBytes is many times the size of the largest tokenizers.
const maxCompanionBytes = 1 << 30

func (m *Model) copyCompanions(folder string) error {
	if m.folder == "" {
		return nil
	}
	templates, _ := fs.Glob(os.DirFS(m.folder), namedTemplates) // It fails only for a bad pattern.
	for _, name := range slices.Concat(companions, templates) {
		if err := copyFile(m.folder, folder, name); err != nil {
			return fmt.Errorf("the export is written, but without %s: %w", name, err)
		}
	}
	return nil
}

// copyFile does nothing if there is no such file, or if both folders have the same one.
func copyFile(from, to, name string) error {
	path := filepath.Join(from, name)
	original, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case !original.Mode().IsRegular() || original.Size() > maxCompanionBytes:
		return fmt.Errorf("%s is not an ordinary file of at most 1 GiB", path)
	}
	if present, err := os.Stat(filepath.Join(to, name)); err == nil && os.SameFile(original, present) {
		return nil
	}
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	folder, name := filepath.Split(filepath.Join(to, name))
	if err := os.MkdirAll(filepath.Clean(folder), 0o755); err != nil {
		return err
	}
	return replaceFile(folder, name, content)
}

// replaceFile never writes through a link, which may lead into the Hugging Face cache.
func replaceFile(folder, name string, content []byte) error {
	draft := filepath.Join(folder, "."+name+".partial")
	if err := os.WriteFile(draft, content, 0o644); err != nil {
		return err
	}
	return os.Rename(draft, filepath.Join(folder, name))
}
