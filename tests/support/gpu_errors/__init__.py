"""What a failing rank printed on an H200, with torch 2.11 and NCCL 2.28. The folders in its paths are shortened."""

from pathlib import Path


def printed(name):
    """Of the assertion's 2,048 lines, the file has three."""
    return Path(__file__).with_name(f"{name}.txt").read_text().splitlines()


def traceback(name):
    """As the probe gives it: without torch's prefix, and without the warnings at the process's exit."""
    return "".join(f"{line.removeprefix('[rank1]: ')}\n" for line in printed(name) if not line.startswith("[rank1]:[W"))
