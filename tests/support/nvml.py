"""A stand-in for the driver's NVML library, beneath the real `pynvml`."""

import ctypes

import pynvml
from pynvml import NVML_ERROR_INSUFFICIENT_SIZE, NVML_ERROR_NOT_FOUND, NVML_SUCCESS

T4 = {"name": "Tesla T4", "mib": 15360, "capability": (7, 5), "driver": "580.65.06"}
A100 = T4 | {"name": "NVIDIA A100-SXM4-80GB", "mib": 81920, "capability": (8, 0)}
H100 = T4 | {"name": "NVIDIA H100 80GB HBM3", "mib": 81559, "capability": (9, 0)}


def install_driver(monkeypatch, gpus, visible=None, mig=None, apps=()):
    """A GPU with `memory_error` reports that in place of its memory.

    `mig` has the MiB of the first GPU's instances, by slot. `apps` has each process's pid and MiB.
    """
    library = _Library(gpus, mig or {}, apps)
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    return library


class _Library:
    """Each method is a C function: it fills its last arguments, and returns a status."""

    def __init__(self, gpus, mig, apps):
        self.sessions = 0
        self._count, self._mig, self._apps = len(gpus), mig, apps
        self._devices = [gpu | {"uuid": f"GPU-{index}a2b"} for index, gpu in enumerate(gpus)]

    def nvmlInitWithFlags(self, flags):
        if not self._count:
            return pynvml.NVML_ERROR_DRIVER_NOT_LOADED
        self.sessions += 1
        return NVML_SUCCESS

    def nvmlShutdown(self):
        self.sessions -= 1
        return NVML_SUCCESS

    def nvmlSystemGetDriverVersion(self, text, size):
        return _put(text, self._devices[0]["driver"].encode())

    def nvmlDeviceGetCount_v2(self, count):
        return _put(count._obj, self._count)

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        return _put(ctypes.c_void_p.from_buffer(handle._obj), index.value + 1)

    def nvmlDeviceGetMaxMigDeviceCount(self, handle, count):
        return _put(count._obj, 7 if self._device(handle) is self._devices[0] else 0)

    def nvmlDeviceGetMigDeviceHandleByIndex(self, handle, slot, instance):
        if slot.value not in self._mig:
            return NVML_ERROR_NOT_FOUND
        self._devices.append({"mib": self._mig[slot.value], "uuid": f"MIG-{slot.value}c3d"})
        return _put(ctypes.c_void_p.from_buffer(instance._obj), len(self._devices))

    def nvmlDeviceGetName(self, handle, text, size):
        return _put(text, self._device(handle)["name"].encode())

    def nvmlDeviceGetUUID(self, handle, text, size):
        return _put(text, self._device(handle)["uuid"].encode())

    def nvmlDeviceGetMemoryInfo(self, handle, memory):
        memory._obj.total = self._device(handle)["mib"] << 20
        return self._device(handle).get("memory_error", NVML_SUCCESS)

    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        if not (capability := self._device(handle)["capability"]):
            return pynvml.NVML_ERROR_NOT_SUPPORTED
        major._obj.value, minor._obj.value = capability
        return NVML_SUCCESS

    def nvmlDeviceGetComputeRunningProcesses_v3(self, handle, count, processes):
        count._obj.value = len(self._apps)
        if processes is None:
            return NVML_ERROR_INSUFFICIENT_SIZE
        for process, (pid, mib) in zip(processes, self._apps, strict=False):
            process.pid, process.usedGpuMemory = pid, -1 if mib is None else mib << 20
        return NVML_SUCCESS

    def _device(self, handle):
        assert self.sessions, "a handle is valid only until the shutdown"
        return self._devices[ctypes.addressof(handle.contents) - 1]


def _put(target, value):
    target.value = value
    return NVML_SUCCESS
