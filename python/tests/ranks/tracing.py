"""Tracers, dispatch modes, the compiler and the profiler see our calls as they see Gloo's."""

import functools
import importlib

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from place import LEFT, RANK, RIGHT, SIZE, Skip, every, same, values, zeros
from torch._subclasses import FakeTensorMode
from torch.distributed import ReduceOp
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode


@functools.cache
def gloo():
    return dist.new_group(backend="gloo")


def collectives(x, group=None):
    """The outputs of many kinds of call. All inputs depend on `x`."""
    total, largest, at_root, copy = x + 1, x + 2, x + 3, x + 4
    dist.all_reduce(total, group=group)
    dist.all_reduce(largest, ReduceOp.MAX, group=group)
    dist.reduce(at_root, 1, ReduceOp.MIN, group=group)
    dist.broadcast(copy, 1, group=group)
    blocks, whole = [x * 0 for _ in range(SIZE)], x.repeat(SIZE)
    dist.all_gather(blocks, x, group=group, async_op=True).wait()
    dist.all_gather_into_tensor(whole, x, group=group)
    part, swapped = x * 0, x * 0
    dist.scatter(part, [x * it for it in range(SIZE)] if RANK == 1 else None, 1, group=group)
    dist.all_to_all_single(swapped, x, [2] * SIZE, [2] * SIZE, group=group)
    dist.barrier(group)
    return [total, largest, *[at_root][: RANK == 1], copy, *blocks, whole, part, swapped]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "c10d":
            # Inductor reads a reduction in this way, where torch allows it.
            boxes = [it for it in arguments if isinstance(it, torch.ScriptObject)]
            self.seen.append([operator, *(it.op() for it in boxes if it._has_method("op"))])
        return operator(*arguments, **keywords or {})


def check_a_trace_keeps_its_calls():
    x = values(RANK, 2 * SIZE)
    for options in {}, {"pre_dispatch": True}:
        traced = make_fx(lambda x: collectives(x), **options)(10 * x)
        outputs = traced(x)
        # A trace has no waits.
        dist.barrier()
        same(outputs, collectives(x, gloo()))


def check_a_mode_sees_the_operators_that_it_sees_on_gloo():
    x = values(RANK, 2 * SIZE)
    with Recorder() as ours:
        outputs = collectives(x)
    group = gloo()
    with Recorder() as theirs:
        same(outputs, collectives(x, group))
    assert ours.seen == theirs.seen and ours.seen


def check_works_are_whole_under_a_mode():
    message, part = zeros(6), zeros(2)
    with Recorder():
        receive, send = dist.irecv(message), dist.isend(values(RANK), RIGHT)
        receive.wait()
        send.wait()
        dist.reduce_scatter_tensor(part, values(RANK, 2 * SIZE), ReduceOp.MAX)
    assert receive.is_completed() and receive._source_rank() == LEFT
    same(message, values(LEFT))
    same(part, every(2 * SIZE).amax(0).view(SIZE, 2)[RANK])


def check_comm_debug_mode_counts():
    with CommDebugMode() as mode:
        dist.all_reduce(values(RANK))
        functional.all_reduce(values(RANK), "sum", dist.group.WORLD).wait()
    assert mode.get_total_counts() == 2


def check_fake_tensors_send_nothing():
    if torch.__version__ < "2.7":
        raise Skip("torch has fake collectives from 2.7")
    importlib.import_module("torch.distributed._tools.fake_collectives")
    if RANK == 0:
        with FakeTensorMode():
            fake = torch.ones(3)
            dist.all_reduce(fake)
        dist.all_reduce(fake)
        dist.all_reduce(torch.ones(3, device="meta"))

    def largest(x):
        dist.all_reduce(y := x + 0, ReduceOp.MAX)
        return y

    for mode in "fake", "symbolic":
        result = make_fx(largest, tracing_mode=mode)(zeros(6))(values(RANK))
        dist.barrier()
        same(result, every().amax(0))


def check_a_compiled_model_trains_and_dynamo_stays_out_of_the_backend():
    def gradients(wrap):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        model = wrap(DistributedDataParallel(net))
        for _ in range(3):
            model(values(RANK).view(2, 3)).pow(3).sum().backward()
        return [parameter.grad for parameter in net.parameters()]

    same(gradients(functools.partial(torch.compile, backend="eager")), gradients(lambda it: it))

    @torch.compile(backend="eager")
    def step(x):
        blocks = [torch.empty_like(x) for _ in range(SIZE)]
        dist.all_gather(blocks, x + 1, async_op=True).wait()
        return torch.stack(blocks) - 1

    same(step(values(RANK)), every())
    codes = [code() for code in torch._dynamo.convert_frame.input_codes.seen if code()]
    ours = [code for code in codes if "/infiniccl/torch/" in code.co_filename]
    assert codes and not ours, ours


def check_collectives_compile_into_one_graph():
    group = dist.new_group()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(x):
        y = x + dist.get_rank(group) - RANK
        dist.all_reduce(y, group=group)
        dist.all_reduce(y)
        return functional.all_gather_tensor(y, 0, group) + 0

    same(step(values(RANK)), (SIZE * every().sum(0)).repeat(SIZE))


def check_a_graph_may_wait_for_an_eager_call():
    blocks = zeros(6, SIZE).t()
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_gather_into_tensor(blocks, values(RANK), async_op=True)
        same(functional.wait_tensor(blocks), every())


def check_functional_calls_with_an_output():
    whole, name = zeros(SIZE * 6), dist.group.WORLD.group_name
    torch.ops._c10d_functional.all_gather_into_tensor_out(values(RANK), SIZE, name, out=whole)
    same(functional.wait_tensor(whole), every().flatten())


def check_the_profiler_has_an_event_for_each_call():
    with torch.profiler.profile(record_shapes=True) as profile:
        collectives(values(RANK, 2 * SIZE))
    events = [it for it in profile.events() if it.name.startswith("infiniccl:")]
    names = [it.name.split(":")[1] for it in events if it.name != "infiniccl:wait"]
    reductions = ["all_reduce", "all_reduce", "reduce"]
    others = ["broadcast", "all_gather", "all_gather", "scatter", "all_to_all", "barrier"]
    assert names == reductions + others
    assert events[0].input_shapes == [[2 * SIZE]]
