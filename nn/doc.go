// Package nn holds layers, optimizers, Hugging Face's model families, and the recipe that spreads a model
// over the mesh axes pp, dp, fsdp, ep, cp and tp.
//
// A model says only what each layer is for, such as a [Linear] whose outputs may be split. The [Recipe] and
// the mesh decide the layouts, and package graph inserts the collectives. You can [Open] a Hugging Face
// model, or write your own on a [Net].
//
// The built-in families are made of parts that your own language model can use too, and that work on every
// mesh. A Llama block is:
//
//	nn.Chain{
//		nn.Residual{attentionNorm, &nn.Attention{...}},
//		nn.Residual{mlpNorm, nn.GatedMLP{...}},
//	}
//
// Put such blocks in a [Decoder], and give its [Sequences.Parts] to [Net.TrainParts].
//
// Training is open too. You can write an [Optimizer], treat [Groups] of parameters differently, return a
// [Net.Metric], and keep running statistics with [Net.UpdateBuffer]. [Model.Extended] changes a built-in model.
package nn
