"""The shapes of simulated jobs. Each takes a `fault(rank, step)`; a step takes about 0.1 s times `scale`."""

from collexport.protocol.events import Operation
from tests.simulation.ranks import steps


def ddp(fault, seconds=40, buckets=1, scale=1):
    @steps(seconds)
    def program(rank, step):
        rank.work(0.03 * scale)
        yield from rank.ddp_backward(0.06 * scale, buckets)
        fault(rank, step)
        rank.work(0.01 * scale)

    return program


def many_buckets(fault, seconds=40, scale=1):
    return ddp(fault, seconds, buckets=6, scale=scale)


def fsdp(fault, seconds=40, scale=1):
    @steps(seconds)
    def program(rank, step):
        for operation in [Operation.ALLGATHER, Operation.REDUCE_SCATTER]:
            for nbytes in [1000, 4000, 4000]:
                rank.work(0.015 * scale)
                yield from rank.collective(operation, nbytes=nbytes)
        fault(rank, step)
        rank.work(0.01 * scale)

    return program


def prefetching(fault, seconds=40, scale=1):
    @steps(seconds)
    def program(rank, step):
        gathering = rank.issue(Operation.ALLGATHER)
        for _ in range(3):
            yield from rank.wait(gathering)
            gathering = rank.issue(Operation.ALLGATHER)
            rank.work(0.03 * scale)
        yield from rank.wait(gathering)
        yield from rank.collective(Operation.REDUCE_SCATTER)
        fault(rank, step)
        rank.work(0.01 * scale)

    return program


def tensor_and_data_parallel(fault, seconds=40, scale=1):
    @steps(seconds)
    def program(rank, step):
        fault(rank, step)
        for _ in range(2):
            rank.work(0.04 * scale)
            yield from rank.collective(ranks=[rank.rank & ~1, rank.rank | 1])
        rank.work(0.02 * scale)
        yield from rank.collective(ranks=range(rank.rank % 2, rank.size, 2))

    return program


def pipelined(fault, seconds=40, scale=1, stages=4, tensor=1, microbatches=8, load=lambda stage: 1):
    """One forward, one backward. A stage's ranks are consecutive; `load` scales its work."""

    def work(rank, stage, share):
        rank.work(share * 0.1 * scale / (microbatches + stages - 1) * load(stage))
        if tensor > 1:
            first = rank.rank - rank.rank % tensor
            yield from rank.collective(ranks=range(first, first + tensor))

    @steps(seconds)
    def program(rank, step):
        width = rank.size // stages
        stage, sends = rank.rank // width, []
        ahead = min(microbatches, stages - 1 - stage)
        for direction in [1] * ahead + [1, -1] * (microbatches - ahead) + [-1] * ahead:
            if 0 <= stage - direction < stages:
                yield from rank.recv(rank.rank - direction * width)
            yield from work(rank, stage, 1 / 3 if direction == 1 else 2 / 3)
            if 0 <= stage + direction < stages:
                sends.append(rank.issue(Operation.SEND, peer=rank.rank + direction * width))
        for send in sends:
            yield from rank.wait(send)
        if width > tensor:
            yield from rank.collective(
                ranks=range(stage * width + rank.rank % tensor, (stage + 1) * width, tensor)
            )
        yield from rank.collective(nbytes=4)  # the gradients' norm
        fault(rank, step)

    return program


def three_dimensions(fault, seconds=40, scale=1):
    return pipelined(fault, seconds, scale, stages=2, tensor=2, microbatches=2)


SHAPES = [ddp, many_buckets, fsdp, prefetching, tensor_and_data_parallel]
