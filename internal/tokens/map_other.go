//go:build !unix

package tokens

import "os"

func openContents(path string, _ int64) (contents, error) { return os.Open(path) }
