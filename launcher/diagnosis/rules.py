"""The texts of known errors. To teach the launcher a new one, add a row or a pattern; the first match wins.

Patterns ignore case. Every gap in them is bounded, so no text can make one slow.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from . import kinds
from .kinds import Kind

OWN, DOUBTFUL, PEER_GONE, TIMED_OUT = "own", "doubtful", "peer-gone", "timed-out"


class Rule(NamedTuple):
    """`blame` says whether the error is the rank's own, may be, or only shows that another rank failed."""

    kind: Kind
    patterns: tuple[str, ...]
    blame: str = OWN
    certain: bool = True
    wording: str = ""  # in place of the kind's


# fmt: off
RULES = (
    # First, since it quotes the error of the rank that did the work.
    Rule(kinds.PEER_LOST,
         (r"once_per_machine: .{0,200} (failed|died) in",), PEER_GONE,
         wording="the rank that it waited for failed"),
    Rule(kinds.SHM_FULL,
         (r"/dev/shm.{0,200}no space left", r"no space left.{0,200}/dev/shm", r"/dev/shm is full",
          r"(creating|allocate|attaching to) shared memory(?!.{0,200}(no such file|too many open|permission denied))",
          r"unable to (write to|resize) file </torch_", r"</torch_.{0,200}no space left", r"posix_fallocate failed",
          r"failed to extend /dev/shm", r"(synchronize|shared_memory)\.py.{0,300}\n.{0,40}no space left")),
    Rule(kinds.SHM_FULL,
         (r"insufficient shared memory", r"workers are out of shared memory"), certain=False),
    Rule(kinds.SIGBUS_MAPPED_FILE,
         (r"changed while it was mapped",)),
    Rule(kinds.GPU_HARDWARE,
         (r"uncorrectable (ecc|nvlink)", r"(ecc|nvlink)_?uncorrectable", r"double.bit ecc", r"fallen off the bus",
          r"gpu is lost", r"gpu requires reset", r"xid.{0,40}\b(48|63|64|74|79|92|94|95|119|120)\b",
          r"invalid access of peer gpu memory over nvlink", r"unable to determine the device handle",
          r"hardware stack error", r"hw exception.{0,80}gpu hang", r"cudaErrorContained")),
    Rule(kinds.DEVICE_SIDE_ASSERT,
         (r"device.side assert(ion)? triggered", r"cudaErrorAssert", r"thread: \[[0-9, ]{1,20}\] assertion")),
    Rule(kinds.MEMLOCK_LIMIT,
         (r"ibv_(reg_mr|reg_dmabuf_mr|create_cq|create_qp)\w{0,10} failed(?! with error (bad address|invalid))",
          r"rlimit_memlock", r"max locked memory", r"ibv_reg_mr.{0,120}cannot allocate memory")),
    Rule(kinds.CUDA_OOM,
         (r"(cuda|hip|xpu|gpu)( error:| failure)?( \d{1,3})? '?out of memory", r"(torch|cuda)\.OutOfMemoryError",
          r"cu(blas|dnn|solver|sparse|fft)_(status_)?alloc_failed", r"cudaErrorMemoryAllocation",
          r"cuda_error_out_of_memory", r"failed to cuda calloc", r"resource_exhausted: out of memory",
          r"\[cuda\]: out of memory", r"cuda runtime error \(2\)", r"cuda driver error: out of memory")),
    Rule(kinds.HOST_OOM,
         (r"DefaultCPUAllocator: (can't allocate|not enough) memory", r"(?<![a-z])(Array)?MemoryError\b",
          r"std::bad_alloc", r"cannot allocate memory", r"oom.kill", r"out of memory: kill", r"OOMKilled",
          r"exceeded (job|step) memory limit", r"task \d{1,6}: out of memory", r"the machine is out of memory")),
    Rule(kinds.TOO_MANY_RANKS,
         (r"invalid device ordinal", r"invalid device id", r"device >= 0 && device < num_gpus",
          r"but your machine only has", r"(device|gpu) index.{0,60}out of range",
          r"on cuda device \d{1,3} but torch\.cuda\.device_count", r"device_id cuda:\d{1,3} is out of range")),
    Rule(kinds.DUPLICATE_GPU,
         (r"duplicate gpu detected", r"multiple ranks.{0,40}same (gpu|device)")),
    Rule(kinds.GPU_DRIVER,
         (r"system not yet initialized", r"driver/library version mismatch", r"driver version is insufficient",
          r"driver on your system is too old", r"found no nvidia driver", r"unsupported display driver",
          r"forward compatibility was attempted", r"no cuda(-capable device is detected| gpus are available)",
          r"cuda (driver initialization failed|unknown error)", r"(failed to|can't) initialize nvml",
          r"nvmlInit\w{0,4}\(\) failed", r"libcuda\.so[.0-9]{0,4}: cannot open", r"fabric ?manager.{0,60}(not|fail)",
          r"couldn't communicate with the nvidia driver", r"only supported with gpus, no gpus found",
          r"cuda-capable devices?(\(s\))? (is/are|are) busy or unavailable", r"cudaErrorSystemNotReady")),
    Rule(kinds.COLLECTIVE_MISMATCH,
         (r"collective mismatch", r"mismatch between collectives", r"message truncated", r"op\.preamble\.length <=",
          r"ddp expects same model", r"appears not to match (sizes|strides) of the same param",
          r"received data size doesn't match", r"mismatched collective", r"disagreement .{0,30}between rank")),
    Rule(kinds.INFINIBAND,
         (r"got completion (with|from peer)", r"IBV_WC_\w{1,30}_ERR", r"ibv_\w{1,30} failed", r"vendor err(or)? \d",
          r"net/ib.{0,80}(async (fatal )?event|fatal error)", r"net/ofi.{0,80}completed with error"), DOUBTFUL),
    Rule(kinds.PORT_IN_USE,
         (r"address already in use", r"EADDRINUSE", r"server socket has failed to (listen|bind)")),
    Rule(kinds.NETWORK_INTERFACE,
         (r"socket(Start|Poll)Connect", r"no socket interface found", r"no (usable listening )?interface found",
          r"connectFullMesh failed", r"unable to find (address|interface) for",
          r"(gloo|nccl|c10d|torch\.distributed).{0,300}(network is unreachable|no route to host)",
          r"(call to connect|connect to \S{1,80}) (failed|returned)",
          r"gloo.{0,200}connect \[[^\]]{1,60}\]:\d{1,5}", r"ss1\.ss_family == ss2\.ss_family",
          r"network addresses of.{0,120}cannot be retrieved"), DOUBTFUL, certain=False),
    Rule(kinds.OPEN_FILES_LIMIT,
         (r"items of ancdata", r"too many open files", r"\bEMFILE\b")),
    Rule(kinds.DISK_FULL,
         (r"no space left on device", r"quota exceeded", r"not enough (free )?disk space", r"\bENOSPC\b",
          r"database or disk is full", r"StorageFull")),
    Rule(kinds.DISK_FULL,
         (r"PytorchStreamWriter failed writing", r"unexpected pos \d{1,20} vs \d", r"basic_ios::clear: iostream error",
          r"\d{1,20} requested and \d{1,20} written"), certain=False),
    Rule(kinds.DDP_CHECKPOINTING,
         (r"mark a variable ready only once", r"marked as ready twice", r"gradient computed twice")),
    Rule(kinds.DDP_UNUSED_PARAMETERS,
         (r"expected to have finished reduction", r"parameters that were not used in producing",
          r"which did not receive grad", r"training graph has changed in this iteration")),
    Rule(kinds.SHARED_CACHE_RACE,
         (r"stale (nfs )?file handle", r"text file busy", r"device or resource busy.{0,200}\.nfs",
          r"(no such file|file exists|not empty).{0,200}(triton/|triton_?cache|torchinductor|torch_extensions)",
          r"(triton/|triton_?cache|torchinductor|torch_extensions).{0,200}(too short|invalid elf|cannot open shared)",
          r"(triton/runtime/cache|triton/compiler|_inductor/codecache).{0,300}\n(JSONDecode|json\.|EOFError|.{0,20}Unpick)",
          r"(no such file|not empty|file exists).{0,300}\.incomplete"), certain=False),
    Rule(kinds.VERSION_MISMATCH,
         (r"undefined symbol", r"version .(GLIBC|GLIBCXX|CXXABI)_", r"no kernel image is available",
          r"compiled (with|against) (a )?different", r"cuda version.{0,60}(does not match|mismatches)",
          r"numpy\.dtype size changed", r"compiled using numpy 1", r"compiled against api version",
          r"operator torchvision::nms does not exist", r"unsupported toolchain", r"cudnn version incompatib",
          r"(numpy\.core\.multiarray|_ARRAY_API) (failed|not found)", r"CUDAMismatchException",
          r"lib(cudart|cudnn|cublas|cusparse|nccl|torch|c10)\w{0,12}\.so[.0-9]{0,8}: cannot open",
          r"cannot import name '\w{1,80}' from.{0,300}(site|dist)-packages", r"mismatched nccl version")),
    Rule(kinds.LOCAL_RANK_ARGUMENT,
         (r"(unrecognized arguments|not used by the HfArgumentParser|no such option|unknown command line flag"
          r"|arguments are required|could not consume arg).{0,300}local[-_]rank",)),
    Rule(kinds.MISSING_MODULE,
         (r"ModuleNotFoundError", r"no module named", r"PackageNotFoundError",
          r"ImportError.{0,200}(requires|pip install|not installed)")),
    Rule(kinds.TORCH_COMPILE,
         (r"BackendCompilerFailed", r"torch\._(dynamo|inductor)\.exc\.", r"InductorError", r"DDPOptimizer",
          r"InternalTorchDynamoError", r"LoweringException", r"CppCompileError", r"triton.{0,40}CompilationError",
          r"FailOnRecompileLimitHit", r"backend='\w{1,60}' raised")),
    Rule(kinds.MISSING_FILE,
         (r"FileNotFoundError", r"no such file or directory(?!.{0,40}no plugin)", r"does not appear to have a file")),
    Rule(kinds.GPU_ILLEGAL_ACCESS,
         (r"illegal memory access", r"cuda error: (misaligned address|unspecified launch failure|an illegal instr)")),
    Rule(kinds.ILLEGAL_INSTRUCTION,
         (r"illegal instruction",)),
    Rule(kinds.BREAKPOINT,
         (r"\bBdbQuit\b",)),
    Rule(kinds.COLLECTIVE_TIMEOUT,
         (r"collective operation timeout", r"ran for \d{1,12} milliseconds before timing out", r"watchdog got stuck",
          r"timed out waiting \d{1,12}ms", r"failed to pass monitoredBarrier", r"timed out in monitoredBarrier",
          r"waiting for clients\. \d", r"timed out initializing process group", r"wait timeout after \d",
          r"(Error:|got error:) socket timeout", r"client socket has timed out", r"RendezvousTimeoutError",
          r"heartbeat monitor timed out", r"dump signal.{0,80}(timeout|another rank)", r"a collective timed out",
          r"application timeout caused pair closure", r"nccl.{0,60}operation timed out"), TIMED_OUT),
    Rule(kinds.PEER_LOST,
         (r"connection closed by (remote )?peer", r"gloo.{0,200}(read error|writev?\b|connection reset|socket closed)",
          r"remote process exit", r"ncclRemoteError", r"socket recv failed", r"socketProgress\w{0,3}:",
          r"failed to recv, got 0 bytes", r"connection was likely closed", r"nccl communicator was aborted",
          r"(Dist\w{1,10}Error|TCPStore|c10d|torch/distributed/).{0,300}\n?.{0,60}(connection reset|broken pipe)",
          r"RendezvousConnectionError", r"grpc::StatusCode::OK \(14 vs", r"client socket has failed to connect",
          r"store->get\(.{0,200}got error"), PEER_GONE),
    Rule(kinds.NCCL_ERROR,
         (r"nccl(System|Internal|UnhandledCuda)Error", r"ncclInvalid", r"nccl error in"), DOUBTFUL, certain=False),
    Rule(kinds.NATIVE_CRASH,
         (r"\] check failed", r"segmentation fault", r"terminate called", r"double free or corruption",
          r"(free|malloc|munmap_chunk|realloc)\(\): (invalid|corrupted)", r"stack smashing detected",
          r"corrupted (size|double-linked)", r"assertion .{0,300}' failed")),
)
# fmt: on


def match(text: str) -> tuple[Rule, str] | None:
    """Return the first rule that fits, and the line that it fits."""
    text = text[:6000]
    lowered = text.lower()
    for rule in RULES:
        if found := _compiled(rule.patterns).search(lowered):
            return rule, text.split("\n")[lowered.count("\n", 0, found.end() - 1)].strip()
    return None


@functools.cache
def _compiled(patterns: tuple[str, ...]) -> re.Pattern[str]:
    # Lower case on both sides is several times faster than re.IGNORECASE.
    return re.compile(re.sub(r"(?<!\\)[A-Z]", lambda letter: letter[0].lower(), "|".join(patterns)))
