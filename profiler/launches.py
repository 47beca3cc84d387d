"""Counts what a call puts on the GPU."""

import torch

from cutlass_gen.profiler.peers.epilogue import Arguments, Peer


def count_launches(call: Peer, arguments: Arguments) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recorded:
        call(arguments)
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in recorded.events())
