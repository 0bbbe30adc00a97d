"""The simulated GPUs do what the other tests assume. An upgrade of torch may break their kernels."""

import simgpu


def test_tensors_events_graphs_and_memory(gpus):
    gpus.python("""
        import torch
        assert torch.arange(5).cuda().clone().tolist() == [0, 1, 2, 3, 4]
        values = torch.full((1 << 16,), 3.0, device="cuda")
        assert (values == 3).all()
        values[-1] = 4
        assert not (values == 3).all()

        value, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph): value.fill_(7)
        assert value.item() == 0
        graph.replay()
        assert value.item() == 7

        held = []
        try:
            while True: held.append(torch.empty(1 << 30, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            assert len(held) == 15  # of 16 GiB, less the context

        # The CPU runs ahead of the GPU.
        torch.cuda._sleep(10**12)
        (event := torch.cuda.Event()).record()
        assert not event.query()

        # Asking about an event breaks a capture, as it does on a GPU.
        with torch.cuda.stream(torch.cuda.Stream()):
            (graph := torch.cuda.CUDAGraph()).capture_begin()
            try: event.query()
            except RuntimeError as error: os._exit("capturing" not in str(error))
        os._exit(2)
    """)


def test_each_collective_gives_the_right_result(gpus):
    gpus.script("""
        import torch, torch.distributed as dist
        torch.cuda.set_device(RANK)
        dist.init_process_group("nccl", device_id=torch.device("cuda", RANK))
        def mine(count=1): return torch.full((count,), RANK + 1.0, device="cuda")

        dist.all_reduce(total := mine()); assert total.item() == 6
        dist.all_reduce(most := mine(), dist.ReduceOp.MAX); assert most.item() == 3
        dist.broadcast(last := mine(), 2); assert last.item() == 3
        dist.all_gather(parts := [mine(n) for n in (1, 2, 3)], mine(RANK + 1))
        assert [part.tolist() for part in parts] == [[1], [2, 2], [3, 3, 3]]
        dist.reduce_scatter(share := mine(), [mine()] * 3); assert share.item() == 6
        dist.all_to_all_single(swapped := mine(3), mine(3)); assert swapped.tolist() == [1, 2, 3]
        dist.all_gather_object(names := [None] * 3, "x" * RANK); assert names == ["", "x", "xx"]
        ring = [dist.P2POp(dist.isend, mine(), (RANK + 1) % 3), dist.P2POp(dist.irecv, got := mine(), (RANK - 1) % 3)]
        for request in dist.batch_isend_irecv(ring): request.wait()
        assert got.item() == (RANK - 1) % 3 + 1
        ends = dist.new_group([0, 2])
        if RANK != 1: dist.all_reduce(total := mine(), group=ends); assert total.item() == 4
        dist.barrier(); dist.destroy_process_group()
    """)
    gpus.launch("--nproc-per-node", 3, "--preload", "torch", "train.py")


def test_two_ranks_on_one_gpu_are_refused(gpus):
    gpus.script("import torch; torch.distributed.init_process_group('nccl', device_id=torch.device('cuda', 0))")
    job = gpus.launch("--nproc-per-node", 2, "--preload", "torch", "train.py", status=1)
    assert "Multiple Ranks are using the same GPU" in job.err


def test_ddp_trains_on_two_hosts_and_a_peer_that_leaves_is_a_remote_error(hosts):
    lab = simgpu.install(hosts(2))
    lab.env |= {"SIMGPU_COUNT": "1", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "200", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
    lab.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4, device="cuda"))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(5): model(torch.ones(4, device="cuda")).sum().backward(); optimizer.step()
        dist.all_reduce(total := torch.full((1,), RANK + 1.0, device="cuda"))
        print(json.dumps([os.uname().nodename, total.item()]))
        if RANK: os._exit(0)
        dist.all_reduce(total); wait_for("never")
    """)
    job = lab.start("--hosts", "node[1-2]", *simgpu.FORWARDING, "train.py")
    assert job.wait() != 0
    assert job.said() == {0: ["node1", 3], 1: ["node2", 3]}, job
    assert job.report["progress"]["steps"] == 5
    assert "Connection closed by remote peer node2" in job.err
    lab.assert_clean()


def test_a_rank_may_exit_while_its_watchdog_waits_for_a_call(gpus):
    gpus.script("""
        import ctypes
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc.sleep, 1, None)  # the watchdog gets a second after torch's destructors have run
        import torch, torch.distributed as dist
        torch.cuda.set_device(RANK)
        dist.init_process_group("nccl", device_id=torch.device("cuda", RANK))
        values = torch.zeros(8, device="cuda")
        torch.cuda._sleep(2 * 10**9)  # torch's exit waits for this
        dist.all_reduce(values)
    """)
    job = gpus.launch("--nproc-per-node", 2, "train.py")
    assert "Watchdog::run" not in job.err
