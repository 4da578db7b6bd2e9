package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/safetensors"
	"github.com/lockstep-ml/lockstep/nn"
)

// The files of a PEFT folder.
const adapterConfigFile, adapterWeightsFile = "adapter_config.json", "adapter_model.safetensors"

func (t *training) validateExport() error {
	given := t.cmd.Flags().Changed
	switch _, err := choose("export-dtype", t.exportDType, dtypes); {
	case err != nil:
		return err
	case !given("export") && (t.merge || given("export-dtype")):
		return errors.New("--merge and --export-dtype need --export")
	case t.merge && !given("lora") && !given("adapter"):
		return errors.New("--merge needs --lora or --adapter")
	}
	return nil
}

func (t *training) exporter() nn.Exporter {
	dtype, _ := choose("export-dtype", t.exportDType, dtypes) // validateExport has checked it
	return nn.Exporter{Model: t.model, BF16: dtype == graph.BF16, Merge: t.merge, Base: t.weights}
}

func refuseExport(verb, path, why string) error {
	return fmt.Errorf("--export would %s %s, which %s; remove it, or name another folder", verb, path, why)
}

const foreign = "is neither what this run began from nor an export of Lockstep's"

// checkAdapterExport lets an adapter replace only the one that this run began from, or an earlier export. It stays out
// of a model's folder, since transformers would then apply it whenever it loads that model.
func (t *training) checkAdapterExport() error {
	if config := filepath.Join(t.export, configFile); isPresent(config) {
		return refuseExport("put an adapter beside", config, "is a whole model's")
	}
	weights := filepath.Join(t.export, adapterWeightsFile)
	began := t.adapter != nil && t.adapterOrigin == t.digests.adapter && sameFile(t.adapter.Files()[0], weights)
	if began || safetensors.AreExported(weights) {
		return nil
	}
	for _, path := range []string{weights, filepath.Join(t.export, adapterConfigFile)} {
		if isPresent(path) {
			return refuseExport("replace", path, foreign)
		}
	}
	return nil
}

func isPresent(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// checkExport lets an export replace only the same model's config, and only the weights that this run
// began from or that an earlier export wrote.
func (t *training) checkExport() error {
	if t.export == "" {
		return nil
	}
	if _, err := t.exporter().Order(); err != nil {
		return fmt.Errorf("--export: %w", err)
	}
	if err := checkWritable("export", t.export); err != nil {
		return err
	}
	if t.exporter().WritesAdapter() {
		return t.checkAdapterExport()
	}
	if adapter := filepath.Join(t.export, adapterConfigFile); isPresent(adapter) {
		return refuseExport("put a whole model beside", adapter, "transformers would apply to it")
	}
	needsBase := t.checkpoint != "" && t.weights != nil && len(t.model.Frozen()) > 0
	if needsBase && sameFile(t.flags.model, t.export) && (t.merge || t.exporter().BF16) {
		return fmt.Errorf("--export would replace the frozen weights in %s with merged or rounded ones, "+
			"and --checkpoint needs them as they are to resume; name another folder", t.export)
	}
	config := filepath.Join(t.export, configFile)
	hasConfig := isPresent(config)
	if hasConfig && !holds(t.export, t.model) {
		return refuseExport("replace", config, "is not this model's")
	}
	if safetensors.IsExport(t.export) {
		return nil
	}
	replaced := safetensors.Replaced(t.export)
	if i := slices.IndexFunc(replaced, func(path string) bool { return !t.beganFrom(path) }); i >= 0 {
		return refuseExport("replace", replaced[i], foreign)
	}
	if len(replaced) > 0 && len(t.weights.Unused()) > 0 {
		return fmt.Errorf("--export would replace weights that hold tensors which an export lacks, such as %s; name another folder", t.weights.Unused()[0])
	}
	if !hasConfig || len(replaced) > 0 {
		return nil
	}
	// transformers would load the export in place of weights in another format.
	entries, err := os.ReadDir(t.export)
	for _, e := range entries {
		if path := filepath.Join(t.export, e.Name()); safetensors.LooksLikeWeights(path) && !t.beganFrom(path) {
			return refuseExport("hide", path, foreign)
		}
	}
	return err
}

// warnOfLostExport is for a run with no checkpoint, whose user may have meant to go on from the earlier export.
func (t *training) warnOfLostExport() {
	switch adapts := t.exporter().WritesAdapter(); {
	case t.export == "":
	case adapts && t.adapter == nil && isPresent(filepath.Join(t.export, adapterWeightsFile)):
		t.say("warning: this run starts from new adapters, and will replace the one in %s; to start from that, give --adapter %[1]s", t.export)
	case !adapts && t.weights == nil && len(safetensors.Replaced(t.export)) > 0:
		t.say("warning: this run starts from random weights, and will replace those in %s; to start from them, give --model %[1]s", t.export)
	}
}

// beganFrom reports whether a file holds weights that the run loaded, now or before its checkpoint.
func (t *training) beganFrom(path string) bool {
	if t.weights == nil || t.origin != unknownDigest && t.origin != t.digests.weights {
		return false
	}
	return slices.ContainsFunc(t.weights.Files(), func(loaded string) bool { return sameFile(loaded, path) })
}

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

// holds says whether a folder's config describes the model.
func holds(folder string, model *nn.Model) bool {
	held, err := nn.Open(filepath.Join(folder, configFile))
	if err != nil || held.Architecture() != model.Architecture() {
		return false
	}
	have, errHave := held.Parameters()
	want, errWant := model.Parameters()
	return errHave == nil && errWant == nil && have == want
}

// exportWeights has rank 0 write the model, one tensor at a time, while the others send it their shares.
func (t *training) exportWeights(ctx context.Context, session *lockstep.Session) error {
	names, err := t.exporter().Order()
	if err != nil {
		return err
	}
	exporting := t.task("Exporting tensors")
	defer exporting.end()
	if t.speaks() {
		err = t.writeExport(func(name string) (*tensor.Dense, error) {
			exporting.advance(slices.Index(names, name), len(names))
			whole, err := session.Collect(ctx, name)
			if err != nil {
				return nil, err
			}
			return whole.Data()
		})
	}
	for i := 0; !t.speaks() && err == nil && i < len(names); i++ {
		_, err = session.Collect(ctx, names[i])
	}
	if err != nil {
		return err
	}
	// The others wait here, or one that has an error to report would end the job while rank 0 still writes.
	return session.FirstError(ctx, nil)
}

// writeExport looks at the folder again, since something else may have been put there during the run.
func (t *training) writeExport(get func(name string) (*tensor.Dense, error)) error {
	refusal := t.checkExport()
	if refusal == nil {
		return t.exporter().Write(t.export, get)
	}
	aside, err := os.MkdirTemp(t.export, "export-")
	if err == nil {
		err = t.exporter().Write(aside, get)
	}
	if err != nil {
		return errors.Join(refusal, err)
	}
	return fmt.Errorf("%w. The model is in %s instead", refusal, aside)
}
