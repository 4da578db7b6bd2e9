"""Time one training step of any config in transformers, with each decoder layer under torch.compile.

The model is in bf16, with f32 master weights and fused AdamW. Experts run in torch._grouped_mm. Attention is cuDNN's,
or flex_attention where the model has a soft cap or sinks, which PyTorch's other fused kernels leave out.

    python3 train_transformers.py CONFIG BATCH SEQ     # prints one JSON line
"""

import argparse
import fcntl
import json
import os
import statistics
import time

import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask

WARMUP, STEPS = 5, 20
NEEDS_FLEX = ("gemma2", "gpt_oss")


def main() -> None:
    p = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    p.add_argument("config")
    p.add_argument("batch", type=int)
    p.add_argument("seq", type=int)
    p.add_argument("--lock", default=os.devnull, help="a file to lock while timing, so that runs can compile side by side")
    args = p.parse_args()
    with open(args.config) as f:
        config = transformers.AutoConfig.for_model(**json.load(f) | {"use_cache": False})
    attention = "flex_attention" if config.model_type in NEEDS_FLEX else "sdpa"
    options = {"experts_implementation": "grouped_mm"} if hasattr(config, "num_experts_per_tok") else {}
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation=attention, **options
        ).train()
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    masks = None
    if attention == "flex_attention":  # made once, where transformers would make them at every step
        masks = {
            kind: create_block_mask(lambda b, h, q, k, n=span: (k <= q) & (q - k < n), None, None, args.seq, args.seq)
            for kind, span in (("full_attention", args.seq), ("sliding_attention", config.sliding_window))
        }

    def backward() -> torch.Tensor:
        tokens = torch.randint(config.vocab_size, (args.batch, args.seq + 1), device="cuda")
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], set_priority=True):
            logits = model(tokens[:, :-1], attention_mask=masks).logits
        loss = F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
        loss.backward()
        return loss

    start = time.perf_counter()
    backward()
    first = time.perf_counter() - start

    weights = [w for w in model.parameters() if w.grad is not None]
    masters = [w.detach().float() for w in weights]
    gradients = [torch.empty_like(w) for w in masters]
    for master, gradient in zip(masters, gradients, strict=True):
        master.grad = gradient
    optimizer = torch.optim.AdamW(masters, lr=1e-4, fused=True)
    seconds = []
    with open(args.lock, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for _ in range(WARMUP + STEPS):
            start = time.perf_counter()
            model.zero_grad()
            loss = backward()
            with torch.no_grad():
                # Fused AdamW divides by grad_scale as it goes, which clips without another pass.
                narrow = [w.grad for w in weights]
                optimizer.grad_scale = torch.nn.utils.get_total_norm(narrow).float().clamp(min=1)
                torch._foreach_copy_(gradients, narrow)
                optimizer.step()
                torch._foreach_copy_(weights, masters)
            last = loss.item()
            seconds.append(time.perf_counter() - start)
    print(
        json.dumps(
            {
                "model": args.config,
                "transformers": transformers.__version__,
                "attention": attention,
                "step_ms": round(statistics.median(seconds[WARMUP:]) * 1e3, 2),
                "first_step_s": round(first, 1),
                "peak_gib": round(torch.cuda.max_memory_reserved() / 2**30, 1),
                "loss": round(last, 2),
            }
        )
    )


if __name__ == "__main__":
    main()
