"""Writes the folders beside it: a small Llama, and what torch.optim.Muon and AdamW make of it in five steps.

Muon orthogonalizes in bfloat16, whose rounding would hide a small mistake. So a second run keeps it in float32.
"""

import contextlib
import json
from pathlib import Path
from unittest import mock

import torch
from transformers import LlamaConfig, LlamaForCausalLM

HERE = Path(__file__).parent
VOCABULARY, BATCH, LENGTH, STEPS = 31, 4, 16, 5


def batch(step: int) -> torch.Tensor:
    columns = [(7 * step + torch.arange(BATCH)) % VOCABULARY]
    for _ in range(LENGTH):
        columns.append((5 * columns[-1] + 3) % VOCABULARY)
    return torch.stack(columns, dim=1)


def save(model: LlamaForCausalLM, name: str) -> None:
    model.save_pretrained(HERE / name)
    (HERE / name / "generation_config.json").unlink()


def train(name: str) -> list[float]:
    model = LlamaForCausalLM.from_pretrained(HERE / "start")
    hidden = [p for p in model.model.layers.parameters() if p.ndim == 2]
    tables = [model.model.embed_tokens.weight, model.lm_head.weight]
    vectors = [p for p in model.parameters() if p.ndim == 1]
    optimizers = [
        torch.optim.Muon(hidden, lr=0.02, weight_decay=0.1),
        torch.optim.AdamW(tables, lr=0.003, betas=(0.9, 0.95), weight_decay=0.1),
        torch.optim.AdamW(vectors, lr=0.003, betas=(0.9, 0.95), weight_decay=0.0),
    ]
    schedules = [torch.optim.lr_scheduler.LambdaLR(o, lambda step: min(1.0, (step + 1) / 3)) for o in optimizers]
    losses = []
    for step in range(STEPS):
        ids = batch(step)
        loss = torch.nn.functional.cross_entropy(model(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten())
        model.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        losses.append(loss.item())
    save(model, name)
    return losses


def main() -> None:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=22,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    save(LlamaForCausalLM(config), "start")
    losses = {}
    in_float32 = mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone)
    for name, context in (("bf16", contextlib.nullcontext()), ("f32", in_float32)):
        with context:
            losses[name] = train(name)
    (HERE / "losses.json").write_text(json.dumps(losses) + "\n")


if __name__ == "__main__":
    main()
