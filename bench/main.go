// Command bench measures a built lockstep command beside PyTorch and JAX, on the same machine and with empty caches.
//
// By default it times estimate and check on large jobs, which needs no GPU. With -gpu it times training and
// rehearses two large jobs. The peers' scripts are embedded, so a copy of this binary and one of lockstep suffice.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"text/tabwriter"
)

type bench struct {
	lockstep, python string // the programs to run
	progress         io.Writer
}

// A workload yields rows of its section's table.
type workload struct {
	name    string
	measure func(context.Context, bench) ([]row, error)
}

type row []string

type section struct {
	title     string
	header    row
	workloads []workload
}

func main() {
	b := bench{progress: os.Stderr}
	flag.StringVar(&b.lockstep, "lockstep", "bin/lockstep", "the built command")
	flag.StringVar(&b.python, "python", cmp.Or(os.Getenv("PYTHON"), "python3"), "the peers' interpreter, also read from PYTHON")
	gpu := flag.Bool("gpu", false, "run the workloads that need a GPU")
	only := flag.String("only", "", "run this workload alone: "+names(offlineSections())+"; with -gpu: "+names(gpuSections()))
	flag.Parse()
	if flag.NArg() > 0 {
		fmt.Fprintf(os.Stderr, "bench: unexpected argument %q; -only picks a workload\n", flag.Arg(0))
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := b.run(ctx, os.Stdout, *gpu, *only)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func offlineSections() []section { return []section{tracerSection(), scaleSection()} }
func gpuSections() []section     { return []section{trainingSection(), rehearsalSection()} }

func (b bench) run(ctx context.Context, out io.Writer, gpu bool, only string) error {
	sections, describe := offlineSections(), processors
	if gpu {
		sections, describe = gpuSections(), cards
	}
	sections, err := pick(sections, only)
	if err != nil {
		return err
	}
	if _, err := runCold(ctx, b.lockstep, "--help"); err != nil {
		return fmt.Errorf("-lockstep must name the built command: %w", err)
	}
	machine, err := describe(ctx)
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "Measured on %s, with empty caches\n", machine)
	for _, s := range sections {
		err = errors.Join(err, b.tabulate(ctx, out, s))
	}
	return cmp.Or(ctx.Err(), err)
}

// tabulate goes on after a workload fails: the figures of the others took minutes.
func (b bench) tabulate(ctx context.Context, out io.Writer, s section) (failures error) {
	var rows []row
	for _, w := range s.workloads {
		if ctx.Err() != nil {
			break
		}
		fmt.Fprintln(b.progress, "running", w.name)
		measured, err := w.measure(ctx, b)
		if err != nil {
			failures = errors.Join(failures, fmt.Errorf("%s: %w", w.name, err))
		}
		for _, r := range measured {
			rows = append(rows, append(row{w.name}, r...))
		}
	}
	if len(rows) == 0 {
		return failures
	}
	fmt.Fprintf(out, "\n%s\n", s.title)
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "Workload\t"+strings.Join(s.header, "\t"))
	for _, r := range rows {
		fmt.Fprintln(table, strings.Join(r, "\t"))
	}
	return errors.Join(failures, table.Flush())
}

func pick(sections []section, only string) ([]section, error) {
	if only == "" {
		return sections, nil
	}
	for _, s := range sections {
		if i := slices.IndexFunc(s.workloads, func(w workload) bool { return w.name == only }); i >= 0 {
			s.workloads = s.workloads[i : i+1]
			return []section{s}, nil
		}
	}
	return nil, fmt.Errorf("no workload %q among %s", only, names(sections))
}

func names(sections []section) string {
	var all []string
	for _, s := range sections {
		for _, w := range s.workloads {
			all = append(all, w.name)
		}
	}
	return strings.Join(all, ", ")
}
