"""Times tensor-parallel decoding with transformers on CPUs, beside Gloo and one process.

torchrun --standalone --nproc-per-node 2 benchmarks/decode.py

The model is any Llama on the Hugging Face Hub or in a folder. It decodes one sequence greedily in
float32, and every contender must choose the tokens that one process chooses.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import tempfile
import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

PROMPT = "The history of parallel computing begins with"


class Decoded(NamedTuple):
    tokens: list[int]
    per_second: float


@torch.no_grad()
def decode(model: Any, prompt: Tensor, count: int) -> Decoded:
    """Times `count` steps. The prompt and the first step, which warm the model up, are not timed."""
    words, cache, tokens, times = prompt, None, [], []
    for _ in range(2 + count):
        output = model(words, cache=cache, use_cache=True)
        words, cache = output.logits[:, -1:].argmax(-1), output.cache
        tokens.append(int(words))
        times.append(time.perf_counter())
    return Decoded(tokens, count / (times[-1] - times[1]))


def save_padded(model: Any, ranks: int, folder: str) -> None:
    """Saves `model` with heads of zeros added until the ranks can share them evenly.

    They change no result. SmolLM2-135M has 3 key-value heads, so it gets a fourth.
    """
    config, weights = copy.deepcopy(model.config), model.state_dict()
    heads = config.num_key_value_heads
    added = -heads % ranks
    config.num_key_value_heads += added
    config.num_attention_heads += added * config.num_attention_heads // heads
    for name, weight in weights.items():
        module = name.split(".")[-2]
        if module in ("q_proj", "k_proj", "v_proj"):
            rows = weight.new_zeros(len(weight) // heads * added, *weight.shape[1:])
            weights[name] = torch.cat([weight, rows])
        elif module == "o_proj" and weight.dim() == 2:
            weights[name] = functional.pad(weight, (0, weight.shape[1] // heads * added))
    model.save_pretrained(folder, state_dict=weights)
    config.save_pretrained(folder)


def decode_in_parallel(
    backend: str, store: Store, rank: int, ranks: int, folder: str, prompt: Tensor, count: int
) -> Decoded:
    """transformers uses the default group's backend, so each turn has a new default group."""
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    plan = DistributedConfig(tp_size=ranks)
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=plan)
    decoded = decode(model, prompt, count)
    dist.barrier()
    dist.destroy_process_group()
    return decoded


def decode_alone(model: Any, threads: int, prompt: Tensor, count: int) -> Decoded:
    usual = torch.get_num_threads()
    torch.set_num_threads(threads)
    decoded = decode(model, prompt, count)
    torch.set_num_threads(usual)
    return decoded


def report(turns: dict[str, list[Decoded]]) -> None:
    """Prints the table, if all have the tokens of the last contender."""
    *_, (expected, *_) = turns.values()
    for label, of_contender in turns.items():
        for tokens, _ in of_contender:
            if tokens != expected.tokens:
                raise AssertionError(f"{label} decodes {tokens}, and not {expected.tokens}")
    print("| Decoding with | Tokens a second | Slowest turn | Fastest turn |")
    print("| --- | --- | --- | --- |")
    for label, of_contender in turns.items():
        speeds = [it.per_second for it in of_contender]
        cells = (f"{it(speeds):.1f}" for it in (statistics.median, min, max))
        print("|", " | ".join([label, *cells]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=24, help="in each turn")
    parser.add_argument("--turns", type=int, default=3)
    flags = parser.parse_args()

    transformers.logging.disable_progress_bar()
    store, rank, ranks = next(rendezvous("env://"))
    tokenizer, threads = AutoTokenizer.from_pretrained(flags.model), torch.get_num_threads()
    work = tokenizer(PROMPT, return_tensors="pt").input_ids, flags.tokens
    turns: dict[str, list[Decoded]] = {}
    with tempfile.TemporaryDirectory() as own_folder:
        if rank == 0:
            whole = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
            save_padded(whole, ranks, own_folder)
            store.set("folder", own_folder)
        folder = store.get("folder").decode()
        for turn in range(flags.turns):
            for backend in "infiniccl", "gloo":
                place = PrefixStore(f"{turn}/{backend}", store), rank, ranks
                decoded = decode_in_parallel(backend, *place, folder, *work)
                turns.setdefault(f"{ranks} ranks on {backend}", []).append(decoded)
            if rank == 0:
                for label, count in ("all ranks'", ranks * threads), ("one rank's", threads):
                    decoded = decode_alone(whole, count, *work)
                    turns.setdefault(f"One process with {label} threads", []).append(decoded)
                store.set(f"{turn}/done", "")
            # The other ranks sleep here, and so leave their cores to that process.
            store.wait([f"{turn}/done"])
    if rank == 0:
        print(f"torch {torch.__version__}, transformers {transformers.__version__}, {flags.model}")
        print(f"Threads for each rank: {threads}. Medians of {flags.turns} turns")
        report(turns)
        print(f"All decoded: {PROMPT + tokenizer.decode(decoded.tokens)!r}")


if __name__ == "__main__":
    main()
