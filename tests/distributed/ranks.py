"""Real processes in one gloo group, which run functions of the test modules on request.

They are forked from one server, so that torch and transformers are imported once. They meet through a file, and talk
over the loopback interface.
"""

import importlib
import multiprocessing
import os
import pickle
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from unittest import mock

import torch
import torch._inductor.config
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

PATIENCE = timedelta(minutes=5)
_PRELOADED = ["opweld.distributed", "torch._inductor.compile_fx", "transformers.models.mixtral.modeling_mixtral"]
_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OPWELD_POLICY": "", "TQDM_DISABLE": "1"}

# Inductor still orders, prunes and schedules the graph. But it compiles no C++, for kernels or to try the CPU out.
without_cpp = torch._inductor.config.patch({"fallback_by_default": True, "cpp.vec_isa_ok": False})


def _serve(rank, count, store, requests):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", PATIENCE, count, rank)
    while True:
        module, name, arguments = pickle.loads(requests.recv_bytes())
        os.environ.pop("TRITON_INTERPRET", None)
        torch.compiler.reset()
        torch.manual_seed(0)
        try:
            outcome = getattr(importlib.import_module(module), name)(dist.group.WORLD, *arguments), None
        except BaseException:  # pytest's own failures are no Exception
            outcome = None, traceback.format_exc()
        requests.send_bytes(pickle.dumps(outcome))


class Ranks:
    """A group for each number of ranks, which starts when it is first asked for."""

    def __init__(self, folder):
        self._folder, self._groups, self._starts = folder, {}, 0

    def _start(self, count):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._starts += 1
        group, store = self._groups.setdefault(count, {}), self._folder / f"store-{self._starts}"
        for rank in range(count):
            ours, theirs = context.Pipe()
            group[ours] = context.Process(target=_serve, args=(rank, count, store, theirs), daemon=True)
            with theirs, mock.patch.dict(os.environ, _ENVIRONMENT):
                group[ours].start()
        return group

    def run(self, count, function, *arguments, may_die=False):
        """What `function(group, *arguments)` returns on each rank, or None where the process ended."""
        pending = {pipe: rank for rank, pipe in enumerate(self._groups.get(count) or self._start(count))}
        results = [None] * count
        try:
            for pipe in pending:
                pipe.send_bytes(pickle.dumps((function.__module__, function.__name__, arguments)))
            while pending:
                ready = wait(list(pending), 2 * PATIENCE.total_seconds())
                assert ready, f"ranks {list(pending.values())} hang"
                rank = pending.pop(ready[0])
                try:
                    results[rank], failure = pickle.loads(ready[0].recv_bytes())
                except EOFError:
                    failure = None if may_die else "its process ended"
                assert not failure, f"rank {rank}: {failure}"
        except BaseException:
            self.stop()  # The others may be halfway through a collective.
            raise
        return results

    def stop(self):
        for group in self._groups.values():
            for process in group.values():
                process.kill()
                process.join()
        self._groups.clear()


def run_kernels():
    """For the rest of this request, the ops run their kernels in Triton's interpreter."""
    os.environ["TRITON_INTERPRET"] = "1"


def mesh_of(group):
    return dist.device_mesh.DeviceMesh.from_group(group, "cpu")


def gathered(tensor):
    """torch cannot gather a gate's and an up's rows that are split two ways, so they are put in order here."""
    if not isinstance(tensor, DTensor):
        return tensor
    plain = [Shard(1) if hasattr(placement, "split_factor") else placement for placement in tensor.placements]
    if not any(hasattr(placement, "split_factor") for placement in tensor.placements):
        return tensor.full_tensor()
    by_rank = DTensor.from_local(tensor.to_local(), tensor.device_mesh, plain).full_tensor()
    return by_rank.unflatten(1, (2, 2, -1)).transpose(1, 2).flatten(1, 3)
