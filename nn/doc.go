// Package nn holds layers, optimizers, the Llama and GPT-2 families, and the recipe that spreads a model
// over the mesh axes pp, dp, fsdp, ep, cp and tp.
//
// A model says only what each layer is for, such as a [Linear] whose outputs may be split. The
// [Recipe] and the mesh decide the layouts, and package graph inserts the collectives. Write your own
// model that way on a [Net], or [Open] a Hugging Face one. Only the latter has layers for cp and ep; your
// own can use [graph.AttentionOptions] and [graph.Value.Route].
package nn
