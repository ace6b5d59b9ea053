"""The contenders by name, and which of them meet in a case. A name that has neither int8 nor nf4 is exact."""

from functools import partial

from benchmarks import quantisers
from benchmarks.contenders import ours, ours_sampling, stock, stock_sampling
from benchmarks.workload import Timing, Workload

CONTENDERS: dict[str, partial[Timing]] = {
    "stock": partial(stock),
    "stock_checkpointed": partial(stock, checkpointed=True),
    "stock_compiled": partial(stock, compile_mode="default"),
    "stock_reduce_overhead": partial(stock, compile_mode="reduce-overhead"),
    "bnb_nf4": partial(stock, quantiser=quantisers.BNB_NF4),
    "bnb_nf4_checkpointed": partial(stock, quantiser=quantisers.BNB_NF4, checkpointed=True),
    "bnb_int8": partial(stock, quantiser=quantisers.BNB_INT8),
    "torchao_int8": partial(stock, quantiser=quantisers.TORCHAO_INT8),
    "torchao_int8_compiled": partial(stock, quantiser=quantisers.TORCHAO_INT8, compile_mode="default"),
    "sdnq_int8": partial(stock, quantiser=quantisers.SDNQ_INT8),
    "sdnq_int8_compiled": partial(stock, quantiser=quantisers.SDNQ_INT8, compile_mode="default"),
    "sdnq_int8_checkpointed": partial(stock, quantiser=quantisers.SDNQ_INT8, checkpointed=True),
    "ours": partial(ours, quantize="none", compile=False),
    "ours_eager": partial(ours, quantize="none", compile=False, eager=True),
    "ours_compiled": partial(ours, quantize="none", compile=True),
    "ours_int8": partial(ours, quantize="int8", compile=False),
    "ours_int8_compiled": partial(ours, quantize="int8", compile=True),
    "ours_nf4": partial(ours, quantize="nf4", compile=False),
    "stock_sampling": partial(stock_sampling),
    "ours_sampling": partial(ours_sampling),
}
QUANTISED_PEERS = ["bnb_nf4", "bnb_int8", "torchao_int8_compiled", "sdnq_int8", "sdnq_int8_compiled"]
FRUGAL_PEERS = ["bnb_nf4_checkpointed", "sdnq_int8_checkpointed"]  # in their place, under a cap on memory
OURS = ["ours", "ours_compiled", "ours_int8", "ours_int8_compiled", "ours_nf4"]


def choose_contenders(workload: Workload, *, quantised: bool, compiled: bool) -> list[str]:
    """Returns the names for a workload. The first is the stock one, to which the others are compared."""
    if workload.method == "sampling":
        return ["stock_sampling", "ours_sampling"]
    if quantised:
        peers = FRUGAL_PEERS if workload.memory_gb else QUANTISED_PEERS
        names = ["stock", "stock_checkpointed", *peers, *OURS]
    else:
        names = ["stock", "ours"]
        if workload.on_cuda:
            names.append("ours_eager")
    if compiled:
        names += ["stock_compiled", "stock_reduce_overhead"]
    return names
