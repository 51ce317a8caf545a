"""Train the GPT of train_gpt.py on several processes, each of which takes a share of every batch.

    numtorch run --nproc-per-node 2 examples/train_distributed.py
    mpiexec -n 4 numtorch run examples/train_distributed.py --mode fsdp --checkpoint run1

The losses are those of one process on the whole batch. A checkpoint can be resumed in either mode, at any world size.
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from train_gpt import GPT, make_optimizer, make_schedule, read_text, sample_batch, train_step


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mode", choices=["ddp", "fsdp"], default="ddp", help="replicate the model, or shard it")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where to train")
    parser.add_argument("--text", type=Path, metavar="FILE", help="a UTF-8 text file to learn from")
    parser.add_argument("--checkpoint", type=Path, metavar="FOLDER", help="to resume from if it exists, and to save to")
    parser.add_argument("--stop-after", type=int, metavar="STEP", help="save and stop before the schedule's end")
    sizes = {"layers": 4, "width": 128, "heads": 4, "context": 128, "batch": 16, "steps": 500, "log-every": 25}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"as in train_gpt.py (default: {default})")
    args = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this with `numtorch run --nproc-per-node N`, or with `mpiexec`")
    if min(getattr(args, name.replace("-", "_")) for name in sizes) < 1 or args.width % args.heads:
        parser.error("sizes must be at least 1, and --width a multiple of --heads")
    if args.batch % int(os.environ["WORLD_SIZE"]):
        parser.error("--batch must be a multiple of the number of processes")
    return args


def spread(model, mode):
    if mode == "ddp":
        return DistributedDataParallel(model)
    for block in model.blocks:
        fully_shard(block)
    return fully_shard(model)


def training_state(model, optimizer, schedule):
    model_state, optimizer_state = get_state_dict(model, optimizer)
    random_state = torch.get_rng_state()
    return {"model": model_state, "optimizer": optimizer_state, "schedule": schedule, "random": random_state}


def main():
    args = parse_arguments()
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(args.device))
    rank, world_size = dist.get_rank(), dist.get_world_size()

    text = read_text(args.text, args.context)
    token_of = {character: token for token, character in enumerate(sorted(set(text)))}
    data = torch.tensor([token_of[character] for character in text])
    torch.manual_seed(1337)  # the same on all ranks, so they draw the same weights and batches
    model = spread(GPT(len(token_of), args.layers, args.width, args.heads, args.context).to(args.device), args.mode)
    optimizer = make_optimizer(model)
    schedule = make_schedule(optimizer, args.steps)
    if args.checkpoint and args.checkpoint.exists():
        dcp.load(state := training_state(model, optimizer, schedule), checkpoint_id=args.checkpoint)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        torch.set_rng_state(state["random"])

    logged_step, logged_time = schedule.last_epoch, time.perf_counter()
    for step in range(schedule.last_epoch + 1, min(args.stop_after or args.steps, args.steps) + 1):
        batch = (each.chunk(world_size)[rank].to(args.device) for each in sample_batch(data, args.batch, args.context))
        loss = torch.tensor(train_step(model, optimizer, *batch), device=args.device)
        schedule.step()
        if step in (1, args.steps) or step % args.log_every == 0:
            dist.all_reduce(loss)
            milliseconds = 1000 * (time.perf_counter() - logged_time) / (step - logged_step)
            logged_step, logged_time = step, time.perf_counter()
            if rank == 0:
                print(f"step {step:4d}  loss {loss.item() / world_size:.6f}  {milliseconds:7.1f} ms/step", flush=True)

    if args.checkpoint:
        dcp.save(training_state(model, optimizer, schedule), checkpoint_id=args.checkpoint)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
