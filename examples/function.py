"""Run a function on four ranks, and get back what each returned: `python examples/function.py`."""

import launcher


def sum_of_ranks(scale: float) -> float:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.tensor(dist.get_rank() * scale)
    dist.all_reduce(total)
    dist.destroy_process_group()
    return total.item()


print(launcher.run(sum_of_ranks, [0.5], nproc_per_node=4).values)
