package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
)

func (t *training) openInputs() (err error) {
	defer t.task("Opening the data and the weights").end()
	if t.data, err = t.openData(t.dataSource, t.seed); err != nil {
		return err
	}
	if v := &t.validation; v.source != "" {
		if v.data, err = t.openData(v.source, ^t.seed); err != nil {
			t.data.close()
			return fmt.Errorf("--val-data: %w", err)
		}
	}
	err = cmp.Or(t.settleEpochs(0, 0), t.validation.scan(t.step))
	if err == nil {
		t.weights, err = t.model.OpenWeights()
	}
	if t.weights != nil && len(t.weights.Unused()) > 0 {
		unused := t.weights.Unused()
		t.say("note: %d stored tensors, such as %s, are no part of the text model; they are neither trained nor exported", len(unused), unused[0])
	}
	if folder := t.flags.tuning.adapter; err == nil && folder != "" {
		t.adapter, err = t.model.OpenAdapter(folder)
	}
	if err == nil {
		err = t.checkExport()
	}
	if err != nil {
		t.closeInputs()
	}
	return err
}

func (t *training) closeInputs() {
	t.data.close()
	t.validation.data.close()
	if t.adapter != nil {
		t.adapter.Close()
	}
	if t.weights != nil {
		t.weights.Close()
	}
}

// checkWritable finds out before training, not after, that a folder cannot take the result.
func checkWritable(flag, folder string) error {
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return fmt.Errorf("--%s: %w", flag, err)
	}
	probe, err := os.CreateTemp(folder, ".probe")
	if err != nil {
		return fmt.Errorf("--%s: %w", flag, err)
	}
	return errors.Join(probe.Close(), os.Remove(probe.Name()))
}
