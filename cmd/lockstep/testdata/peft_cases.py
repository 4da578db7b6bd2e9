"""Evaluate Lockstep's adapters in PEFT, and make adapters for Lockstep to evaluate. See peft_test.go."""

import json
import re
import shutil
import sys
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM


def base(folder: str | Path) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")


def measure(model: torch.nn.Module) -> dict[str, float]:
    ids = torch.tensor([request["ids"]])
    loss = model.eval()(input_ids=ids, labels=ids).loss
    loss.backward()
    norm = sum(p.grad.square().sum() for p in model.parameters() if p.grad is not None).sqrt()
    return {"loss": loss.item(), "grad_norm": norm.item()}


def load(case: dict) -> dict[str, float]:
    return measure(peft.PeftModel.from_pretrained(base(case["model"]), case["folder"], is_trainable=True))


def make(case: dict) -> dict[str, float]:
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=5, **case["config"])
    model = peft.get_peft_model(base(case["model"]), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(case["folder"])
    return measure(model)


def make_for_transformers_4(case: dict) -> dict[str, float]:
    """Each expert had linear layers of its own there, under the names that the model's file still has."""
    weights, adapter, folder = load_file(Path(case["model"], "model.safetensors")), {}, Path(case["folder"])
    for name, weight in weights.items():
        if re.search(rf"\.({'|'.join(case['config']['target_modules'])})\.weight$", name):
            a, b = torch.randn(2, weight.shape[1]) / 5, torch.randn(weight.shape[0], 2) / 10
            module = "base_model.model." + name.removesuffix(".weight")
            adapter |= {module + ".lora_A.weight": a, module + ".lora_B.weight": b}
            weights[name] = weight + 5 / 2 * b @ a
    save_file(adapter, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(dict(peft_type="LORA", r=2, lora_alpha=5, **case["config"])))
    (folder / "merged").mkdir()
    save_file(weights, folder / "merged/model.safetensors")
    shutil.copy(Path(case["model"], "config.json"), folder / "merged")
    return {"loss": measure(base(folder / "merged"))["loss"]}


torch.manual_seed(0)
torch.set_num_threads(1)
request = json.loads(Path(sys.argv[1]).read_text())
version = tuple(int(part) for part in peft.__version__.split(".")[:3])
results = []
for case in request["cases"]:
    try:
        too_old = version < (0, 19, 1) and case["needs_0_19"]
        results.append({"skipped": "needs PEFT 0.19.1"} if too_old else {"want": globals()[case["action"]](case)})
    except Exception as error:
        results.append({"error": repr(error)[:500]})
Path(sys.argv[1]).write_text(json.dumps(results))
