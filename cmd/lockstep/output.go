package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync/atomic"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
)

func printJSON(cmd *cobra.Command, value any) error {
	return failed(json.NewEncoder(cmd.OutOrStdout()).Encode(value))
}

// printResult prints for a script or for people, and reports a failure to write.
func printResult(cmd *cobra.Command, result interface{ print(io.Writer) }, asJSON bool) error {
	if asJSON {
		return printJSON(cmd, result)
	}
	var text bytes.Buffer
	result.print(&text)
	_, err := text.WriteTo(cmd.OutOrStdout())
	return failed(err)
}

// printTable aligns rows in columns.
func printTable(w io.Writer, indent string, rows ...[]string) {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		fmt.Fprintln(table, indent+strings.Join(row, "\t"))
	}
	table.Flush()
}

func counted(count int, noun string) string {
	if count != 1 {
		noun += "s"
	}
	return humanize.Comma(int64(count)) + " " + noun
}

func percent(part, whole float64) string { return fmt.Sprintf("%.0f%%", 100*part/max(whole, 1e-300)) }

var errNotRead = errors.New("nothing is reading it")

// An interruptibleWriter gives up on a write that is stuck after a signal, such as one to a full pipe, so
// that the process can go on to save its work.
type interruptibleWriter struct {
	w           io.Writer
	interrupted <-chan struct{}
	abandoned   atomic.Bool
}

func (i *interruptibleWriter) Write(data []byte) (int, error) {
	if i.abandoned.Load() {
		return 0, errNotRead
	}
	type outcome struct {
		n   int
		err error
	}
	done, own := make(chan outcome, 1), bytes.Clone(data)
	go func() {
		n, err := i.w.Write(own)
		done <- outcome{n, err}
	}()
	var patience <-chan time.Time
	for interrupted := i.interrupted; ; {
		select {
		case o := <-done:
			return o.n, o.err
		case <-interrupted:
			interrupted, patience = nil, time.After(stuckWrite)
		case <-patience:
			i.abandoned.Store(true)
			return 0, errNotRead
		}
	}
}
