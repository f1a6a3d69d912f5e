"""Facts about the host that every back end shares."""

import os
import platform
import re


def operating_system() -> str:
    """The system's name and major version."""
    if platform.system() == "Darwin":
        return f"macOS {platform.mac_ver()[0].split('.')[0]}"
    return f"{platform.system()} {platform.release().split('.')[0]}"


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def tf32() -> str:
    """Whether MLX may round float32 operands for its matrix units: "on" or "off".

    Asking MLX would fix the setting for good, so this reads the variable as MLX's `atoi` will.
    """
    number = re.match(r"\s*[-+]?\d+", os.environ.get("MLX_ENABLE_TF32", "1"), re.ASCII)
    return "on" if number and int(number[0]) else "off"
