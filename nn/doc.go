// Package nn holds layers, optimizers, the Llama and GPT-2 families, and the recipe that spreads a model
// over the mesh axes pp, dp, fsdp, ep, cp and tp.
//
// A model says only what each layer is for, such as a [Linear] whose outputs may be split. The
// [Recipe] and the mesh decide the layouts, and package graph inserts the collectives. [Model] is
// written that way, against this package's own exported layers; so can yours be, on a [Net].
package nn
