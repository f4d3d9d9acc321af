"""Says why `make test-gpu` cannot run here, if it cannot."""

import importlib.util
import sys

PACKAGES = {
    "click": "click",
    "cryptography": "cryptography",
    "grpc": "grpcio",
    "google": "protobuf",
    "psutil": "psutil",
    "pynvml": "nvidia-ml-py",
    "regex": "regex",
    "rich": "rich",
    "tenacity": "tenacity",
    "hypothesis": "hypothesis",
    "pytest": "pytest",
    "pytest_timeout": "pytest-timeout",
    "xdist": "pytest-xdist",
    "torch": "torch",
}


def refuse(why):
    sys.exit(f"make test-gpu has tested nothing: {why}.")


if missing := [package for module, package in PACKAGES.items() if not importlib.util.find_spec(module)]:
    refuse(f"{sys.executable} lacks {', '.join(missing)}; set GPU_PYTHON to a Python that has them")

torch = importlib.import_module("torch")
if not torch.version.cuda:
    refuse(
        f"there is no GPU for {sys.executable}, whose torch {torch.__version__} was built without CUDA; "
        "if this machine has one, set GPU_PYTHON to a Python with torch for CUDA"
    )
if not torch.cuda.is_available():
    refuse(f"there is no GPU that torch {torch.__version__} can use; check nvidia-smi and CUDA_VISIBLE_DEVICES")
if not torch.distributed.is_nccl_available():
    refuse(f"torch {torch.__version__} was built without NCCL")
print(
    f"{torch.cuda.get_device_name()}, torch {torch.__version__}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"
)
