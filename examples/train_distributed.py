"""Train gpt.mod on many GPUs, or CPU processes: torchrun --nproc-per-node 2 train_distributed.py"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import modspec

CONTEXT, BATCH = 64, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ddp", action="store_true", help="replicate the weights, not shard them")
    parser.add_argument("--steps", type=int, default=100, help="how many more to take")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and save to")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("launch this with torchrun")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")

    gpt = modspec.load(Path(__file__).with_name("gpt.mod"), vocab=256)
    torch.manual_seed(0)  # Sharding assumes that every rank starts from the same weights.
    model = gpt.GPT().to(device)
    if options.ddp:
        model = DistributedDataParallel(model)
    else:
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    optimizer = gpt.GPTOptimizer(model)  # After wrapping, from which it learns the layout.

    def progress(step: int) -> dict:
        weights, state = get_state_dict(model, optimizer)
        return {"weights": weights, "state": state, "step": step}

    done = 0
    if options.checkpoint and (options.checkpoint / ".metadata").exists():
        dcp.load(saved := progress(0), checkpoint_id=options.checkpoint)
        weights, state, done = saved["weights"], saved["state"], saved["step"]
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)

    text = torch.tensor(list("\n".join(topics.values()).encode()), device=device)
    windows = text.unfold(0, CONTEXT + 1, 1)
    for step in range(done + 1, done + options.steps + 1):
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        batch = windows[torch.randint(len(windows), (BATCH,))]
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and (step % 10 == 0 or step == done + 1):
            print(f"step {step}: loss {loss.item():.3f}")

    if options.checkpoint:
        dcp.save(progress(done + options.steps), checkpoint_id=options.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
