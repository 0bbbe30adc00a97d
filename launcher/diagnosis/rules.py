"""The table of known errors. To teach the launcher a new one, add a row or a wording; the first match wins.

Patterns ignore case. Every gap in them is bounded, so no text can make one slow.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

OWN, DOUBTFUL, PEER_GONE, TIMED_OUT = "own", "doubtful", "peer-gone", "timed-out"


class Rule(NamedTuple):
    """`blame` says whether the error is the rank's own, may be, or only shows that another rank failed."""

    kind: str
    cause: str
    fix: str
    wordings: tuple[str, ...] = ()
    blame: str = OWN
    certain: bool = True


# fmt: off
RULES = (
    # First, since it quotes the error of the rank that did the work.
    Rule("peer-lost", "the rank that it waited for failed", "",
         (r"once_per_machine: .{0,200} (failed|died) in",), PEER_GONE),
    Rule("shm-full", "/dev/shm is full",
         "docker: --shm-size=8g. Kubernetes: a memory emptyDir at /dev/shm. Or use fewer DataLoader workers.\n"
         "--min-shm 8G catches this before the job starts.",
         (r"/dev/shm.{0,200}no space left", r"no space left.{0,200}/dev/shm", r"/dev/shm is full",
          r"(creating|allocate|attaching to) shared memory(?!.{0,200}(no such file|too many open|permission denied))",
          r"unable to (write to|resize) file </torch_", r"</torch_.{0,200}no space left", r"posix_fallocate failed",
          r"failed to extend /dev/shm", r"(synchronize|shared_memory)\.py.{0,300}\n.{0,40}no space left")),
    Rule("shm-full", "/dev/shm is full", "",
         (r"insufficient shared memory", r"workers are out of shared memory"), certain=False),
    Rule("sigbus-mapped-file", "a file changed while it was mapped",
         "Write the file once, before any rank maps it: move that step into --prepare, with --prepare-dir.",
         (r"changed while it was mapped",)),
    Rule("gpu-hardware", "a GPU has a hardware fault",
         "Leave the host out with --exclude, and have it checked (dmesg | grep Xid).\n"
         "With spare hosts and --max-restarts, launch replaces it.",
         (r"uncorrectable (ecc|nvlink)", r"(ecc|nvlink)_?uncorrectable", r"double.bit ecc", r"fallen off the bus",
          r"gpu is lost", r"gpu requires reset", r"xid.{0,40}\b(48|63|64|74|79|92|94|95|119|120)\b",
          r"invalid access of peer gpu memory over nvlink", r"unable to determine the device handle",
          r"hardware stack error", r"hw exception.{0,80}gpu hang", r"cudaErrorContained")),
    Rule("device-side-assert", "a check failed inside a GPU kernel, usually an index out of range",
         "Check token ids and labels against the embedding's and the classifier's size.\n"
         "--env CUDA_LAUNCH_BLOCKING=1 shows the right line.",
         (r"device.side assert(ion)? triggered", r"cudaErrorAssert", r"thread: \[[0-9, ]{1,20}\] assertion")),
    Rule("memlock-limit", "the limit on locked memory is too low for InfiniBand",
         "Make `ulimit -l` unlimited: in limits.conf, in slurmd's unit, or with docker --ulimit memlock=-1.",
         (r"ibv_(reg_mr|reg_dmabuf_mr|create_cq|create_qp)\w{0,10} failed(?! with error (bad address|invalid))",
          r"rlimit_memlock", r"max locked memory", r"ibv_reg_mr.{0,120}cannot allocate memory")),
    Rule("cuda-oom", "the GPU is out of memory",
         "Lower the batch size or sequence length, or use activation checkpointing or sharding (FSDP, ZeRO).",
         (r"(cuda|hip|xpu|gpu)( error:| failure)?( \d{1,3})? '?out of memory", r"(torch|cuda)\.OutOfMemoryError",
          r"cu(blas|dnn|solver|sparse|fft)_(status_)?alloc_failed", r"cudaErrorMemoryAllocation",
          r"cuda_error_out_of_memory", r"failed to cuda calloc", r"resource_exhausted: out of memory",
          r"\[cuda\]: out of memory", r"cuda runtime error \(2\)", r"cuda driver error: out of memory")),
    Rule("host-oom", "the machine is out of memory",
         "Use fewer DataLoader workers, offload or cache less, or give the job more memory.",
         (r"DefaultCPUAllocator: (can't allocate|not enough) memory", r"(?<![a-z])(Array)?MemoryError\b",
          r"std::bad_alloc", r"cannot allocate memory", r"oom.kill", r"out of memory: kill", r"OOMKilled",
          r"exceeded (job|step) memory limit", r"task \d{1,6}: out of memory", r"the machine is out of memory")),
    Rule("too-many-ranks", "there are more ranks on the host than GPUs",
         "Lower --nproc-per-node or the host's slots, check CUDA_VISIBLE_DEVICES, and pick the GPU by LOCAL_RANK.",
         (r"invalid device ordinal", r"invalid device id", r"device >= 0 && device < num_gpus",
          r"but your machine only has", r"(device|gpu) index.{0,60}out of range",
          r"on cuda device \d{1,3} but torch\.cuda\.device_count", r"device_id cuda:\d{1,3} is out of range")),
    Rule("duplicate-gpu", "two ranks use the same GPU",
         "Call torch.cuda.set_device(LOCAL_RANK) before the first collective, and start one rank per GPU.",
         (r"duplicate gpu detected", r"multiple ranks.{0,40}same (gpu|device)")),
    Rule("gpu-driver", "the GPU driver is missing, not ready or too old",
         "Run nvidia-smi on the host. Match the driver to torch's CUDA, and on NVSwitch start nvidia-fabricmanager.",
         (r"system not yet initialized", r"driver/library version mismatch", r"driver version is insufficient",
          r"driver on your system is too old", r"found no nvidia driver", r"unsupported display driver",
          r"forward compatibility was attempted", r"no cuda(-capable device is detected| gpus are available)",
          r"cuda (driver initialization failed|unknown error)", r"(failed to|can't) initialize nvml",
          r"nvmlInit\w{0,4}\(\) failed", r"libcuda\.so[.0-9]{0,4}: cannot open", r"fabric ?manager.{0,60}(not|fail)",
          r"couldn't communicate with the nvidia driver", r"only supported with gpus, no gpus found",
          r"cuda-capable devices?(\(s\))? (is/are|are) busy or unavailable", r"cudaErrorSystemNotReady")),
    Rule("collective-mismatch", "the ranks disagree on a collective",
         "Every rank must make the same calls with the same shapes. TORCH_DISTRIBUTED_DEBUG=DETAIL names the first.",
         (r"collective mismatch", r"mismatch between collectives", r"message truncated", r"op\.preamble\.length <=",
          r"ddp expects same model", r"appears not to match (sizes|strides) of the same param",
          r"received data size doesn't match", r"mismatched collective", r"disagreement .{0,30}between rank")),
    Rule("infiniband", "the InfiniBand or RoCE network failed",
         "Check ibstat, NCCL_IB_HCA and NCCL_IB_GID_INDEX. NCCL_IB_DISABLE=1 shows whether the fabric is at fault.",
         (r"got completion (with|from peer)", r"IBV_WC_\w{1,30}_ERR", r"ibv_\w{1,30} failed", r"vendor err(or)? \d",
          r"net/ib.{0,80}(async (fatal )?event|fatal error)", r"net/ofi.{0,80}completed with error"), DOUBTFUL),
    Rule("port-in-use", "the port is taken",
         "Leave out --master-port and any port in the script, so that a free one is picked, or stop what holds it.",
         (r"address already in use", r"EADDRINUSE", r"server socket has failed to (listen|bind)")),
    Rule("network-interface", "the ranks cannot reach each other on the network that they picked",
         "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface that all hosts share, and check firewalls.",
         (r"socket(Start|Poll)Connect", r"no socket interface found", r"no (usable listening )?interface found",
          r"connectFullMesh failed", r"unable to find (address|interface) for",
          r"(gloo|nccl|c10d|torch\.distributed).{0,300}(network is unreachable|no route to host)",
          r"(call to connect|connect to \S{1,80}) (failed|returned)",
          r"gloo.{0,200}connect \[[^\]]{1,60}\]:\d{1,5}", r"ss1\.ss_family == ss2\.ss_family",
          r"network addresses of.{0,120}cannot be retrieved"), DOUBTFUL, certain=False),
    Rule("open-files-limit", "the limit on open files was reached",
         "Raise `ulimit -n`, or call torch.multiprocessing.set_sharing_strategy('file_system').",
         (r"items of ancdata", r"too many open files", r"\bEMFILE\b")),
    Rule("disk-full", "a disk or quota is full",
         "Free space or quota where the job writes its checkpoints and caches (df -h, quota).",
         (r"no space left on device", r"quota exceeded", r"not enough (free )?disk space", r"\bENOSPC\b",
          r"database or disk is full", r"StorageFull")),
    Rule("disk-full", "a disk or quota is full", "",
         (r"PytorchStreamWriter failed writing", r"unexpected pos \d{1,20} vs \d", r"basic_ios::clear: iostream error",
          r"\d{1,20} requested and \d{1,20} written"), certain=False),
    Rule("ddp-checkpointing", "DDP saw a gradient twice, usually from reentrant activation checkpointing",
         "Checkpoint with use_reentrant=False, or pass static_graph=True to DDP.",
         (r"mark a variable ready only once", r"marked as ready twice", r"gradient computed twice")),
    Rule("ddp-unused-parameters", "some parameters got no gradient, so DDP could not finish the step",
         "Freeze or remove them, or pass find_unused_parameters=True to DDP.",
         (r"expected to have finished reduction", r"parameters that were not used in producing",
          r"which did not receive grad", r"training graph has changed in this iteration")),
    Rule("shared-cache-race", "several processes wrote to one cache at once",
         "Put TRITON_CACHE_DIR, TORCHINDUCTOR_CACHE_DIR and TORCH_EXTENSIONS_DIR on a local disk.\n"
         "Build data caches with --prepare and --prepare-dir.",
         (r"stale (nfs )?file handle", r"text file busy", r"device or resource busy.{0,200}\.nfs",
          r"(no such file|file exists|not empty).{0,200}(triton/|triton_?cache|torchinductor|torch_extensions)",
          r"(triton/|triton_?cache|torchinductor|torch_extensions).{0,200}(too short|invalid elf|cannot open shared)",
          r"(triton/runtime/cache|triton/compiler|_inductor/codecache).{0,300}\n(JSONDecode|json\.|EOFError|.{0,20}Unpick)",
          r"(no such file|not empty|file exists).{0,300}\.incomplete"), certain=False),
    Rule("version-mismatch", "a library was built for other versions than those installed",
         "Reinstall or rebuild it for this torch, CUDA and GPU, the same on every host (launch check).",
         (r"undefined symbol", r"version .(GLIBC|GLIBCXX|CXXABI)_", r"no kernel image is available",
          r"compiled (with|against) (a )?different", r"cuda version.{0,60}(does not match|mismatches)",
          r"numpy\.dtype size changed", r"compiled using numpy 1", r"compiled against api version",
          r"operator torchvision::nms does not exist", r"unsupported toolchain", r"cudnn version incompatib",
          r"(numpy\.core\.multiarray|_ARRAY_API) (failed|not found)", r"CUDAMismatchException",
          r"lib(cudart|cudnn|cublas|cusparse|nccl|torch|c10)\w{0,12}\.so[.0-9]{0,8}: cannot open",
          r"cannot import name '\w{1,80}' from.{0,300}(site|dist)-packages", r"mismatched nccl version")),
    Rule("local-rank-argument", "the script and the launcher disagree on the --local_rank argument",
         "Read the LOCAL_RANK variable instead. launch passes --local_rank=N only with --local-rank-arg,\n"
         "and `launch deepspeed` unless --no_local_rank.",
         (r"(unrecognized arguments|not used by the HfArgumentParser|no such option|unknown command line flag"
          r"|arguments are required|could not consume arg).{0,300}local[-_]rank",)),
    Rule("missing-module", "a module is not installed for this interpreter",
         "Install it on every host, or name the right interpreter with --python.",
         (r"ModuleNotFoundError", r"no module named", r"PackageNotFoundError",
          r"ImportError.{0,200}(requires|pip install|not installed)")),
    Rule("torch-compile", "torch.compile failed",
         "TORCHDYNAMO_DISABLE=1 shows whether the model runs without it.\n"
         "Under DDP, try torch._dynamo.config.optimize_ddp = False.",
         (r"BackendCompilerFailed", r"torch\._(dynamo|inductor)\.exc\.", r"InductorError", r"DDPOptimizer",
          r"InternalTorchDynamoError", r"LoweringException", r"CppCompileError", r"triton.{0,40}CompilationError",
          r"FailOnRecompileLimitHit", r"backend='\w{1,60}' raised")),
    Rule("missing-file", "a file is missing",
         "Check the path on that host. If only rank 0 creates it, create it with --prepare instead.",
         (r"FileNotFoundError", r"no such file or directory(?!.{0,40}no plugin)", r"does not appear to have a file")),
    Rule("gpu-illegal-access", "a GPU kernel used memory that is not its own",
         "--env CUDA_LAUNCH_BLOCKING=1 shows the right line. If it follows one host, suspect that GPU.",
         (r"illegal memory access", r"cuda error: (misaligned address|unspecified launch failure|an illegal instr)")),
    Rule("illegal-instruction", "a binary uses an instruction that this CPU lacks",
         "Install or rebuild it for the oldest CPU in the job.", (r"illegal instruction",)),
    Rule("breakpoint", "its debugger was quit, or had no terminal",
         "Only the rank named by --debug-rank has a terminal.", (r"\bBdbQuit\b",)),
    Rule("collective-timeout", "a collective timed out",
         "Move long work that only some ranks do into --prepare, or raise init_process_group's timeout.",
         (r"collective operation timeout", r"ran for \d{1,12} milliseconds before timing out", r"watchdog got stuck",
          r"timed out waiting \d{1,12}ms", r"failed to pass monitoredBarrier", r"timed out in monitoredBarrier",
          r"waiting for clients\. \d", r"timed out initializing process group", r"wait timeout after \d",
          r"(Error:|got error:) socket timeout", r"client socket has timed out", r"RendezvousTimeoutError",
          r"heartbeat monitor timed out", r"dump signal.{0,80}(timeout|another rank)", r"a collective timed out",
          r"application timeout caused pair closure", r"nccl.{0,60}operation timed out"), TIMED_OUT),
    Rule("peer-lost", "it lost its connection to another rank",
         "Look at the last lines of the ranks that did not complain; --log-dir keeps each rank's apart.",
         (r"connection closed by (remote )?peer", r"gloo.{0,200}(read error|writev?\b|connection reset|socket closed)",
          r"remote process exit", r"ncclRemoteError", r"socket recv failed", r"socketProgress\w{0,3}:",
          r"failed to recv, got 0 bytes", r"connection was likely closed", r"nccl communicator was aborted",
          r"(Dist\w{1,10}Error|TCPStore|c10d|torch/distributed/).{0,300}\n?.{0,60}(connection reset|broken pipe)",
          r"RendezvousConnectionError", r"grpc::StatusCode::OK \(14 vs", r"client socket has failed to connect",
          r"store->get\(.{0,200}got error"), PEER_GONE),
    Rule("nccl-error", "NCCL failed without saying why", "Run again with --env NCCL_DEBUG=WARN.",
         (r"nccl(System|Internal|UnhandledCuda)Error", r"ncclInvalid", r"nccl error in"), DOUBTFUL, certain=False),
    Rule("native-crash", "native code crashed",
         "Suspect the library in the innermost frame: match its version to torch's, or try without it.",
         (r"\] check failed", r"segmentation fault", r"terminate called", r"double free or corruption",
          r"(free|malloc|munmap_chunk|realloc)\(\): (invalid|corrupted)", r"stack smashing detected",
          r"corrupted (size|double-linked)", r"assertion .{0,300}' failed")),
    Rule("sigbus", "a bus error, whose cause is not established",
         "One of three: /dev/shm is full (df -h /dev/shm); a mapped file was rewritten, as when several machines\n"
         "build one cache (use --prepare with --prepare-dir); or the disk under a mapped file is full.", certain=False),
    Rule("killed", "something outside the job killed it", "Look for a scheduler, a watchdog or a person on that host."),
    Rule("rank-exited-early", "it finished while the others still needed it",
         "Give every rank the same number of batches (drop_last=True, or DDP's join), and let none return early."),
    Rule("hang", "the job stopped making progress",
         "Look at what the odd rank out is doing. If that is only slow, raise --hang-timeout."),
)
# fmt: on


def named(kind: str) -> Rule:
    """Return the row that holds a kind's fix."""
    return next(rule for rule in RULES if rule.kind == kind and rule.fix)


def match(text: str) -> tuple[Rule, str] | None:
    """Return the first rule that fits, and the line that it fits."""
    text = text[:6000]
    lowered = text.lower()
    for rule in RULES:
        if rule.wordings and (found := _compiled(rule.wordings).search(lowered)):
            return rule, text.split("\n")[lowered.count("\n", 0, found.end() - 1)].strip()
    return None


@functools.cache
def _compiled(wordings: tuple[str, ...]) -> re.Pattern[str]:
    # Lower case on both sides is several times faster than re.IGNORECASE.
    return re.compile(re.sub(r"(?<!\\)[A-Z]", lambda letter: letter[0].lower(), "|".join(wordings)))
