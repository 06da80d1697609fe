"""The GPU's utilisation, read beside the loop, and its memory."""

import threading

import torch

_SECONDS_BETWEEN_READINGS = 0.25


class Gpu:
    """On a CPU, or where the driver does not tell, the readings are zero."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._closed = device, threading.Event()
        self.utilisation = 0.0
        """The share of the last moments in which any process ran a kernel."""
        if device.type == "cuda":
            threading.Thread(target=self._read, daemon=True, name="gpu").start()

    def memory(self) -> tuple[int, int] | None:
        """This process's peak, and the device's total, in bytes."""
        if self._device.type != "cuda":
            return None
        total = torch.cuda.get_device_properties(self._device).total_memory
        return torch.cuda.max_memory_reserved(self._device), total

    def close(self) -> None:
        self._closed.set()

    def _read(self) -> None:
        try:
            import pynvml

            pynvml.nvmlInit()
            # By its UUID, since NVML numbers the devices in another order than CUDA does.
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(self._device).uuid}")
            while not self._closed.wait(_SECONDS_BETWEEN_READINGS):
                self.utilisation = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
        except Exception as error:  # a MIG slice and some containers have no such reading
            self.utilisation = 0.0
            print(f"The GPU's utilisation cannot be read: {error!r}")
