"""A simulated job on GPUs, as the traces that torch.profiler would write of it. Times are in microseconds."""

import json
import random
from dataclasses import dataclass, field

LAYERS, KERNEL_US, TRANSFER_US, LAUNCH_US, ELEMENTS = 4, 5000, 2000, 30, 1_000_000
BASE_NS = 1_790_000_000 * 10**9
FIRST_STEP = 10


@dataclass
class Rank:
    """Has a host that queues work, a stream for computing, and one for each group."""

    rank: int
    metadata: str  # what the kernels tell: "none" as in torch 2.1, "groups" as in 2.4, or "sequences"
    chance: random.Random
    host: float = 0
    gpu: float = 0
    speed: float = 1
    streams: dict = field(default_factory=dict)
    counts: dict = field(default_factory=dict)
    events: list = field(default_factory=list)
    correlation: int = 0

    def span(self, category, name, begin, end, thread=1, **arguments):
        times = {"ts": round(begin, 3), "dur": round(end - begin, 3)}
        if category == "kernel":
            arguments |= {"device": 0, "stream": thread, "grid": [8, 1, 1], "block": [512, 1, 1]}
        arguments["External id"] = self.correlation
        self.events.append(
            {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": thread, **times, "args": arguments}
        )

    def spend(self, microseconds, name=None, category="user_annotation"):
        if name:
            self.span(category, name, self.host, self.host + microseconds)
        self.host += microseconds

    def launch(self, category, name):
        self.correlation += 1
        self.span(
            "cuda_runtime", "cudaLaunchKernel", self.host + 5, self.host + 15, correlation=self.correlation
        )
        self.spend(LAUNCH_US, name, category)

    def compute(self, kernels):
        for _ in range(kernels):
            self.launch("cpu_op", "aten::mm")
            begin = max(self.host, self.gpu)
            self.gpu = begin + KERNEL_US / kernels / self.speed * self.chance.uniform(0.98, 1.02)
            self.span("kernel", "gemm", begin, self.gpu, 7, correlation=self.correlation)


def collective(members, group, operation="all_reduce", peers=None):
    """Returns when it ends. Each member's kernel begins when its earlier work and calls are done."""
    for own in members:
        own.launch("user_annotation", f"nccl:{peers[own.rank] if peers else operation}")
    begins = [max(own.host, own.gpu, own.streams.get(group, 0)) for own in members]
    end = max(begins) + TRANSFER_US
    for own, begin in zip(members, begins, strict=True):
        own.streams[group], own.counts[group] = end, own.counts.get(group, 0) + 1
        arguments = {"correlation": own.correlation}
        if own.metadata != "none":
            name = peers[own.rank].split()[0] if peers else operation.replace("_", "")
            arguments |= {"Collective name": name, "In msg nelems": ELEMENTS, "dtype": "BFloat16"}
            arguments |= {"Process Group Name": group}
        if own.metadata == "sequences":
            arguments |= {"Seq": own.counts[group], "Comms Id": 2**64 - own.counts[group]}
        own.span("kernel", "ncclDevKernel_Generic(ncclDevComm*)", begin, end, 20 + int(group), **arguments)
    return end


def wait(members, end):
    for own in members:
        own.gpu = max(own.gpu, end)


def compute(members, kernels):
    for own in members:
        own.compute(kernels)


def ddp(ranks, kernels):
    """Each layer's gradients are reduced while the next layer's are computed."""
    for _ in range(LAYERS):
        compute(ranks, kernels)
    for _ in range(LAYERS):
        compute(ranks, kernels)
        end = collective(ranks, "0")
    wait(ranks, end)


def fsdp(ranks, kernels):
    """Each layer's parameters are gathered while the layer before it is computed."""
    end = collective(ranks, "0", "all_gather")
    for layer in range(2 * LAYERS):
        wait(ranks, end)
        end = collective(ranks, "0", "all_gather") if layer < 2 * LAYERS - 1 else 0
        compute(ranks, kernels)
    wait(ranks, collective(ranks, "0", "reduce_scatter"))


def tensor_parallel(ranks, kernels):
    for _ in range(2 * LAYERS):
        compute(ranks, kernels)
        for first in range(0, len(ranks), 2):
            wait(ranks[first : first + 2], collective(ranks[first : first + 2], str(1 + first // 2)))
    wait(ranks, collective(ranks, "0"))


def two_stages(ranks, kernels):
    """Each even rank sends to the next one, and gets an answer."""
    for first in range(0, len(ranks), 2):
        for sender, receiver in (ranks[first : first + 2], ranks[first : first + 2][::-1]):
            for _ in range(LAYERS):
                sender.compute(kernels)
            names = {
                sender.rank: f"send {sender.rank}->{receiver.rank}",
                receiver.rank: f"recv {receiver.rank}<-{sender.rank}",
            }
            wait([sender, receiver], collective([sender, receiver], "0", peers=names))
    wait(ranks, collective(ranks, "0"))


def simulate(shape, fault=lambda rank, step: None, steps=4, size=4, metadata="sequences", kernels=2, seed=0):
    """Returns the ranks. `fault` is called as each of them begins a step."""
    ranks = [Rank(rank, metadata, random.Random(f"{seed} {rank}")) for rank in range(size)]
    for step in range(steps):
        begins = [own.host for own in ranks]
        for own in ranks:
            own.spend(300, "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__")
            fault(own, step)
        shape(ranks, kernels)
        for own, begin in zip(ranks, begins, strict=True):
            own.compute(kernels)
            own.spend(50, "Optimizer.step#SGD.step")
            own.spend(max(0, own.gpu - own.host), "aten::item", "cpu_op")
            own.span("user_annotation", f"ProfilerStep#{FIRST_STEP + step}", begin, own.host)
    return ranks


def write(folder, ranks, clock_us=lambda rank: 0, keeps=lambda rank, event: True):
    """`clock_us` tells how far each rank's clock is ahead, and `keeps` which events its profiler has seen."""
    folder.mkdir(parents=True, exist_ok=True)
    for own in ranks:
        info, pair = {"backend": "nccl", "rank": own.rank, "world_size": len(ranks)}, own.rank // 2
        shift, trace = clock_us(own.rank), {"schemaVersion": 1, "distributedInfo": info}
        if own.metadata == "none":
            shift += BASE_NS // 1000
        else:
            info["pg_config"] = [{"pg_name": "0", "pg_desc": "default_pg", "ranks": list(range(len(ranks)))}]
            info["pg_config"] += [
                {"pg_name": str(1 + pair), "pg_desc": "tp", "ranks": [2 * pair, 2 * pair + 1]}
            ]
        trace["traceEvents"] = [
            each | {"ts": each["ts"] + shift} for each in own.events if keeps(own.rank, each)
        ]
        trace |= {} if own.metadata == "none" else {"baseTimeNanoseconds": BASE_NS}
        (folder / f"trace-{own.rank}.json").write_text(json.dumps(trace))
    return folder
