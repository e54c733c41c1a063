"""Which GPU a kernel is compiled for. A simulated chip is none, so kernels take their portable paths."""


def current_target() -> None:
    return None


def is_cuda() -> bool:
    return False


def cuda_capability_geq(major: int, minor: int = 0) -> bool:
    return False


is_hip = is_hip_cdna3 = is_hip_cdna4 = is_hip_gfx1250 = is_cuda
