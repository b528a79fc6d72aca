"""This machine's devices and their free memory, as a language model's runtime sees them."""

import re
from dataclasses import dataclass

from placement.envs.hardware.catalogue import DeviceModel, find_model, recognise
from placement.envs.hardware.topology import available_memory
from placement.envs.problem.cluster import Cluster, Device
from placement.graphs.formats.language import llama_cpp
from placement.graphs.formats.language.model import LLAMA_CPP
from placement.graphs.support.errors import InputError, some

HOST = "CPU"
MARGIN = 2**30  # of what is free, as llama.cpp's own fit keeps
PORTABLE = ("Vulkan", "GPUOpenCL")  # back ends that list a card which its maker's may list too
_INTEGRATED = re.compile(r"Apple|Graphics|Radeon\S* \d+M|Adreno|Mali|Tegra|Orin")  # if the catalogue lacks it
_LISTED = re.compile(r"^ +(\S+): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)


@dataclass(frozen=True)
class FoundGpu:
    name: str
    description: str
    total: int
    free: int
    is_integrated: bool = False
    capability: float | None = None

    @property
    def model(self) -> DeviceModel | None:
        return recognise(self.description, self.total)


def llama_cpp_gpus() -> list[FoundGpu]:
    listed = _LISTED.findall(llama_cpp.run(llama_cpp.FIT, "--list-devices").stdout)
    return [
        FoundGpu(
            name, text, int(total) * llama_cpp.MIB, int(free) * llama_cpp.MIB, bool(_INTEGRATED.search(text))
        )
        for name, text, total, free in listed
        if int(total)  # BLAS is listed too
    ]


def torch_gpus() -> list[FoundGpu]:
    import torch

    gpus = []
    for number in range(torch.cuda.device_count()):
        (free, total), card = torch.cuda.mem_get_info(number), torch.cuda.get_device_properties(number)
        capability = card.major + card.minor / 10
        gpus.append(FoundGpu(f"cuda:{number}", card.name, total, free, bool(card.is_integrated), capability))
    return gpus


def find_serving_cluster(runtime: str) -> Cluster:
    if runtime == LLAMA_CPP and not llama_cpp.is_installed():
        raise InputError(
            f"to find this machine's devices, {llama_cpp.INSTALL}. Or describe them: give --cluster a file "
            'with a [[device]] for each, such as name = "CUDA0" and model = "RTX 4090"'
        )
    gpus = _each_once(llama_cpp_gpus() if runtime == LLAMA_CPP else torch_gpus())
    host = Device(HOST, model="CPU", memory=(free := available_memory()), reserve=min(MARGIN, free))
    unknown = dict.fromkeys(gpu.description for gpu in gpus if gpu.model is None)
    notes = (f"the catalogue lacks {some(unknown)}, so its speed is a guess",) if unknown else ()
    return Cluster([*map(_device, gpus), host], notes=notes)


def _each_once(gpus: list[FoundGpu]) -> list[FoundGpu]:
    def card(gpu: FoundGpu) -> str:
        return gpu.model.name if gpu.model else gpu.description.partition(" (")[0]

    native = {card(gpu) for gpu in gpus if not gpu.name.startswith(PORTABLE)}
    return [gpu for gpu in gpus if not (gpu.name.startswith(PORTABLE) and card(gpu) in native)]


def _device(gpu: FoundGpu) -> Device:
    model = gpu.model
    # An unknown GPU in the host's memory reads it no faster than the host does.
    rates = find_model("CPU").figures if model is None and gpu.is_integrated else {}
    return Device(
        gpu.name,
        model=model.name if model else None,
        memory=gpu.free,
        reserve=min(MARGIN, gpu.free),
        flop_rate=rates.get("flop_rate"),
        memory_bandwidth=rates.get("memory_bandwidth"),
        shared_memory=gpu.is_integrated and model is None,
        capability=gpu.capability,
    )
