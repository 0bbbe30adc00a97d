"""Train a small language model with DDP: NCCL on GPUs, gloo without. It is a plain torchrun script.

It resumes from its checkpoint, which has to be in a folder that all hosts share. SIGUSR1 or SIGTERM makes it save
and leave.
"""

import argparse
import hashlib
import json
import os
import signal
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

CONTEXT, WIDTH, BATCH = 32, 48, 8


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
        self.head = nn.Linear(WIDTH, vocabulary)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, tokens.device)
        return self.head(self.block(self.words(tokens) + self.positions.weight, mask, is_causal=True))


def batch_for(tokens: np.ndarray, step: int, rank: int) -> torch.Tensor:
    """Depends on the step and the rank alone, so a resumed run sees what an undisturbed one would."""
    starts = np.random.default_rng([step, rank]).integers(len(tokens) - CONTEXT, size=BATCH)
    return torch.from_numpy(np.stack([tokens[start : start + CONTEXT + 1] for start in starts])).long()


def loss_of(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def digest(*tensors: torch.Tensor) -> str:
    return hashlib.sha256(b"".join(each.detach().cpu().numpy().tobytes() for each in tensors)).hexdigest()[:12]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=os.environ.get("LAUNCH_PREPARE_DIR", "cache"))
    parser.add_argument("--checkpoint", type=Path, default="checkpoint.pt")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=20)
    options = parser.parse_args()

    told_to_leave: list[int] = []
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda received, _: told_to_leave.append(received))

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, world = dist.get_rank(), dist.get_world_size()

    tokens = np.memmap(options.cache / "tokens.bin", dtype=np.int32, mode="r")
    torch.manual_seed(0)
    model = LanguageModel(len(json.loads((options.cache / "vocabulary.json").read_text()))).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    done = 0
    if options.checkpoint.exists():
        saved = torch.load(options.checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]
        if rank == 0:
            print(f"resumed after step {done}")
    parallel = DistributedDataParallel(model)
    # DDP regroups its gradients after the first step, which changes the rounding. Get that over with.
    first = batch_for(tokens, done, rank).to(device)
    loss_of(parallel, first).backward()
    print(f"first batch {digest(first)}")

    for step in range(done + 1, options.steps + 1):
        optimizer.zero_grad()
        loss = loss_of(parallel, batch_for(tokens, step - 1, rank).to(device))
        loss.backward()
        optimizer.step()
        # All ranks must leave after the same step, whenever the signal reached each.
        shared = torch.tensor([loss.item() / world, len(told_to_leave)], device=device)
        dist.all_reduce(shared)
        mean_loss, leaving = shared.tolist()
        saving = step % options.save_every == 0 or step == options.steps or leaving
        if rank == 0 and (saving or step == 1):
            print(f"step {step} loss {mean_loss:.3f}")
        if rank == 0 and saving:
            draft = options.checkpoint.with_suffix(".draft")
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, draft)
            draft.replace(options.checkpoint)
        if leaving:
            break

    print(f"weights {digest(*model.parameters())}")
    dist.barrier()


if __name__ == "__main__":
    main()
    # Only once the model is gone. If DDP lets go of a gloo group last, torch can deadlock as it joins gloo's threads.
    dist.destroy_process_group()
