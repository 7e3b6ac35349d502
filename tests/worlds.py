"""Real gloo processes on loopback, which start once and then run one function after another."""

import multiprocessing.connection
import os
import pickle
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

PATIENCE = timedelta(seconds=30)


class World:
    def __init__(self, size, rendezvous):
        # Forking from a server that has done the imports saves seconds a rank.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "modspec"])
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, size, rendezvous.as_uri())
            self.pipes.append(ours)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()

    @property
    def alive(self):
        return all(process.is_alive() for process in self.processes)

    def run(self, function, *args, **kwargs):
        """What `function` returns on each rank. A failure ends the world, whose ranks may hang."""
        for pipe in self.pipes:
            pipe.send((function, args, kwargs))
        results = {}
        try:
            while waiting := [pipe for pipe in self.pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, 2 * PATIENCE.total_seconds())
                assert ready, "no rank answered"
                results[ready[0]], failure = pickle.loads(ready[0].recv_bytes())
                assert failure is None, failure
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def _serve(pipe, rank, size, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rendezvous, PATIENCE, size, rank)
    while True:
        function, args, kwargs = pipe.recv()
        try:
            answer = function(*args, **kwargs), None
        except BaseException:  # noqa: BLE001  pytest's failures are not `Exception`s.
            answer = None, f"rank {rank}: {traceback.format_exc()}"
        # Plain pickling: a pipe's own would put each tensor in shared memory.
        pipe.send_bytes(pickle.dumps(answer))
