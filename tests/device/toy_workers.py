"""Targets of worker processes that use the emulated GPU."""

import torch
from device.emulator import emulate_gpu
from device.toy_modules import SYNCING_FUNCTIONS

from asyncrl.utils.cuda_graph import CudaGraphFunction


def call_syncing_functions():
    """Call the same code through two graph functions, as inference does."""
    with emulate_gpu():
        for _ in range(2):
            function = CudaGraphFunction(SYNCING_FUNCTIONS["nonzero"], torch.device("cuda"))
            for _ in range(4):
                function(torch.ones(3))
