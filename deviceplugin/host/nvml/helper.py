"""The helper process that calls NVML. It only reads.

python -m deviceplugin.host.nvml.helper poll|listen LIBRARY GPU...
"""

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

import msgspec
import pynvml as nvml

from deviceplugin.host.nvml.messages import Begin, Listening, Message, Reading, Unusable, XidEvent
from deviceplugin.host.orphan import die_with_parent
from deviceplugin.text import storable

_UNUSABLE = {
    nvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
    nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "version mismatch between the NVML library and the loaded driver",
    nvml.NVML_ERROR_NO_PERMISSION: "no permission on /dev/nvidia*",
    nvml.NVML_ERROR_OPERATING_SYSTEM: "no permission on /dev/nvidia*: the operating system blocked access",
}
_DENIED = (nvml.NVML_ERROR_NO_PERMISSION, nvml.NVML_ERROR_OPERATING_SYSTEM)
_BROKEN = (nvml.NVML_ERROR_UNKNOWN, nvml.NVML_ERROR_IRQ_ISSUE, nvml.NVML_ERROR_INSUFFICIENT_POWER)
_GRAVE = (
    nvml.NVML_ERROR_GPU_IS_LOST,
    nvml.NVML_ERROR_RESET_REQUIRED,
    nvml.NVML_ERROR_DRIVER_NOT_LOADED,
    nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
)
_HW_SLOWDOWN = 0x08 | 0x40 | 0x80  # general, thermal, power brake
_WHOLE_GPU = 0xFFFFFFFF
_MAX_INSTANCES = 64
_WAIT_MS = 5000


def _say(message: Message) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(message) + b"\n")
    sys.stdout.buffer.flush()


def _ask(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except nvml.NVMLError as error:
        if error.value in _GRAVE:
            raise
        return None


def _handle(gpu: str) -> Any:
    return nvml.nvmlDeviceGetHandleByPciBusId(gpu.encode())


def _read_recovery_action(handle: Any, reading: Reading) -> None:
    fields = _ask(nvml.nvmlDeviceGetFieldValues, handle, [nvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    if fields and fields[0].nvmlReturn == nvml.NVML_SUCCESS:  # an unsupported field reads zero
        reading.recovery_action = fields[0].value.uiVal


def _read_memory(handle: Any, reading: Reading) -> None:
    if rows := _ask(nvml.nvmlDeviceGetRemappedRows, handle):
        reading.remap_pending, reading.remap_failed = bool(rows[2]), bool(rows[3])
    pending = _ask(nvml.nvmlDeviceGetRetiredPagesPendingStatus, handle)
    if pending is not None:
        causes = range(nvml.NVML_PAGE_RETIREMENT_CAUSE_COUNT)
        reading.retirement_pending = bool(pending)
        reading.retired_pages = sum(len(_ask(nvml.nvmlDeviceGetRetiredPages, handle, c) or ()) for c in causes)
    reading.ecc_uncorrectable = _ask(
        nvml.nvmlDeviceGetTotalEccErrors,
        handle,
        nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
        nvml.NVML_VOLATILE_ECC,
    )


def _read_clocks(handle: Any, reading: Reading) -> None:
    reasons = _ask(nvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    if reasons is None:  # its name before driver 535
        reasons = _ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
    if reasons is not None:
        reading.hw_slowdown = bool(reasons & _HW_SLOWDOWN)


def _read_mig(handle: Any, reading: Reading) -> None:
    modes = _ask(nvml.nvmlDeviceGetMigMode, handle)
    if modes is None:
        return
    reading.mig_on, reading.mig_pending = bool(modes[0]), modes[0] != modes[1]
    if not reading.mig_on:
        return
    # GPU instances, not MIG devices: on a vGPU host the guest creates the compute instances.
    counts = []
    for profile in range(nvml.NVML_GPU_INSTANCE_PROFILE_COUNT):
        if info := _ask(nvml.nvmlDeviceGetGpuInstanceProfileInfo, handle, profile, 1):
            found, count = (nvml.c_nvmlGpuInstance_t * _MAX_INSTANCES)(), ctypes.c_uint()
            if _ask(nvml.nvmlDeviceGetGpuInstances, handle, info.id, found, ctypes.byref(count)) is None:
                return
            counts.append(count.value)
    reading.mig_instances = sum(counts) if counts else None


def _read_vgpu_types(handle: Any, reading: Reading) -> None:
    for type_id in _ask(nvml.nvmlDeviceGetSupportedVgpus, handle) or ():
        if name := _ask(nvml.nvmlVgpuTypeGetName, type_id):
            reading.vgpu_types[type_id] = name


def _examine(gpu: str) -> Reading:
    reading = Reading(gpu)
    try:
        handle = _handle(gpu)
        for read in (_read_recovery_action, _read_memory, _read_clocks, _read_mig, _read_vgpu_types):
            read(handle, reading)
    except nvml.NVMLError as error:
        reading.detail = str(error)
        if error.value == nvml.NVML_ERROR_GPU_IS_LOST:
            reading.outcome = "lost"
        elif error.value == nvml.NVML_ERROR_RESET_REQUIRED:
            reading.outcome = "reset-required"
        elif error.value in _DENIED:
            reading.outcome = "no-permission"
        elif error.value in _UNUSABLE:
            raise
        else:
            reading.outcome = "no-handle" if error.value in _BROKEN else "no-answer"
    return reading


def _poll(gpus: list[str]) -> None:
    for gpu in gpus:
        _say(Begin(gpu))
        _say(_examine(gpu))


def _listen(gpus: list[str]) -> None:
    events = nvml.nvmlEventSetCreate()
    watched = {}  # by pointer value: two handles to one GPU compare unequal
    for gpu in gpus:
        _say(Begin(gpu))
        try:
            handle = _handle(gpu)
            nvml.nvmlDeviceRegisterEvents(handle, nvml.nvmlEventTypeXidCriticalError, events)
        except nvml.NVMLError:
            continue
        watched[ctypes.cast(handle, ctypes.c_void_p).value] = gpu
    while True:
        _say(Listening(list(watched.values())))  # also shows that the wait has not hung
        if not watched:
            return
        try:
            event = nvml.nvmlEventSetWait_v2(events, _WAIT_MS)
        except nvml.NVMLError as error:
            if error.value != nvml.NVML_ERROR_TIMEOUT:
                raise
            continue
        if source := watched.get(ctypes.cast(event.device, ctypes.c_void_p).value):
            instance = None if event.gpuInstanceId == _WHOLE_GPU else event.gpuInstanceId
            _say(XidEvent(source, event.eventData, instance))


def main(mode: str, library: str, *gpus: str) -> None:
    try:
        # By full path: LD_LIBRARY_PATH would expose the driver root's libc too.
        nvml.nvmlLib = ctypes.CDLL(library)
        # Attaching every GPU at once would let one bad GPU fail the start.
        nvml.nvmlInitWithFlags(nvml.NVML_INIT_FLAG_NO_ATTACH)
        {"poll": _poll, "listen": _listen}[mode](list(gpus))
        nvml.nvmlShutdown()
    except nvml.NVMLError as error:
        _say(Unusable(_UNUSABLE.get(error.value) or f"NVML failed: {error}"))
    except OSError as error:
        _say(Unusable(storable(f"cannot load NVML: {error}")))


if __name__ == "__main__":
    die_with_parent()
    main(*sys.argv[1:])
    os._exit(0)  # the library's exit handlers are one more place to hang
