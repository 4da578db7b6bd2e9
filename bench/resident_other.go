//go:build !linux

package main

import "os"

func peakResident(*os.ProcessState) float64 { return 0 }
