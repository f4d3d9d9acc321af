"""GPUs for the real pynvml, by a mock of NVIDIA's library that is compiled into build/ when it is first needed.

The folder that MOCK_NVML names is the machine, and any process may change it:

    count          the number of GPUs. Without it, the driver is not loaded
    wedged         while this is there, calls hang
    xids           a line `GPU XID` for each event
    N/NAME         a reading of GPU N. One that is missing is not supported
    N/error        every reading fails with this code, as with 15 for a GPU that is lost
    N/process-PID  the bytes that it holds, for as long as it lives. An id too large for Linux is another namespace's
"""

import os
import subprocess
import zlib
from pathlib import Path

GIB = 1024**3
_SOURCE = Path(__file__).with_name("mock.c")
_HEALTHY = {"memory_total": 80 * GIB, "memory_used": GIB, "power_limit": 700_000, "temperature": 55, "ecc_errors": 3}
# As they were read on an H200. Power is in milliwatts.
TRAINS = {"utilization": 98, "power": 660_000}
WAITS_IN_NCCL = {"utilization": 100, "power": 131_000}
RUNS_TINY_KERNELS = {"utilization": 7, "power": 129_000}


def library():
    path = _SOURCE.parents[3] / f"build/nvml-{zlib.crc32(_SOURCE.read_bytes()):08x}/libnvidia-ml.so.1"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")  # Several tests may be here at once.
        flags = "-shared", "-fPIC", "-O1", "-Wall", f"-Wl,-soname,{path.name}"
        subprocess.run(["cc", *flags, "-o", draft, _SOURCE], check=True, timeout=120)
        draft.replace(path)
    return path


class Gpus:
    def __init__(self, folder=None):
        """By default those of this process's machine."""
        self.folder = Path(folder or os.environ["MOCK_NVML"])

    @classmethod
    def make(cls, folder, count):
        gpus = cls(folder)
        for number in range(count):
            (gpus.folder / str(number)).mkdir(parents=True)
            gpus.set(number, reasons=0x4, recovery=0, remapping_failed=0, **_HEALTHY, **TRAINS)
        (gpus.folder / "xids").touch()
        (gpus.folder / "count").write_text(str(count))
        return gpus

    @property
    def variables(self):
        folders = filter(None, (str(library().parent), os.environ.get("LD_LIBRARY_PATH")))
        return {"MOCK_NVML": str(self.folder), "LD_LIBRARY_PATH": os.pathsep.join(folders)}

    def set(self, number, **readings):
        for name, value in readings.items():
            draft = self.folder / f"draft-{os.getpid()}"
            draft.write_text(str(value))
            draft.replace(self.folder / str(number) / name)

    def hold(self, number, size=GIB, pid=None):
        self.set(number, **{f"process-{pid or os.getpid()}": size})

    def log_xid(self, number, xid):
        with open(self.folder / "xids", "a") as file:
            file.write(f"{number} {xid}\n")

    def wedge(self):
        (self.folder / "wedged").touch()

    def release(self):
        (self.folder / "wedged").unlink(missing_ok=True)
