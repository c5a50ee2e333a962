"""How much of a LoRA's gain survives merging into FP8 weights, saving and loading."""

import argparse
import tempfile
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers

import octavo.pytorch as te


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--targets", nargs="+", default=["q_proj", "v_proj"], help="the layers to adapt")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--length", type=int, default=64, help="tokens of the Python language reference to learn")
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(" ".join(topics["execmodel"].split()), verbose=False).input_ids
    learnt, unseen = torch.tensor(tokens[: 2 * options.length], device=options.device).view(2, 1, -1)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
    model = te.convert(model.to(options.device), fp8_weights=True)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=options.targets))

    @torch.no_grad()
    def report(stage: str, model: Any) -> float:
        losses = [float(model(ids, labels=ids, use_cache=False).loss) for ids in (learnt, unseen)]
        print(f"{stage:<20}loss {losses[0]:.4f}, and {losses[1]:.4f} on the text that follows", flush=True)
        return losses[0]

    before = report("FP8 weights", model)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=options.lr)
    for _ in range(options.steps):
        model(learnt, labels=learnt, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    tuned = report("with the LoRA", model)
    model = model.merge_and_unload()
    report("merged", model)
    with tempfile.TemporaryDirectory() as folder:
        te.save_fp8(model, folder)
        loaded = report("saved and loaded", te.load_fp8(folder, device=options.device))
    print(f"{(before - loaded) / (before - tuned):.1%} of the gain is kept")


if __name__ == "__main__":
    main()
