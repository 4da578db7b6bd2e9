package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
)

func printJSON(cmd *cobra.Command, value any) error {
	return failed(json.NewEncoder(cmd.OutOrStdout()).Encode(value))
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
