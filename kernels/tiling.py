"""Choosing block sizes for a chip, by a quick estimate."""

from itertools import product

from tapein import Chip, cdiv, next_power_of_2


def working_bytes(chip: Chip) -> int:
    """The room for values that are not dot operands."""
    return chip.register_bytes or chip.tcm_bytes


def powers_of_2(size: int, most: int, least: int = 1) -> list[int]:
    """The block sides worth trying for a dimension of `size`."""
    top = min(next_power_of_2(size), most)
    return [side for side in (1 << shift for shift in range(top.bit_length())) if side >= min(least, top)]


def stream_block(chip: Chip, elements: int, bytes_per_element: int) -> int:
    """Elements for each program of a kernel that streams: several programs to a PE, and work for all."""
    fits = working_bytes(chip) // (4 * bytes_per_element)
    share = max(elements // (4 * chip.pe.count), 256)
    return min(next_power_of_2(max(min(fits, share, 8192), 1) + 1) // 2, next_power_of_2(elements))


def gemm_blocks(
    chip: Chip, m: int, n: int, k: int, itemsize: int, given: tuple[int | None, ...]
) -> tuple[int, ...]:
    """block_m, block_n and block_k. Those `given` are kept."""
    sides = [
        [side] if side else powers_of_2(size, most)
        for side, size, most in zip(given, (m, n, k), (512, 512, 128))
    ]

    def fits(blocks: tuple[int, ...]) -> bool:
        bm, bn, bk = blocks
        staged, held = 2 * (bm + bn) * bk * itemsize, bm * bn * (4 + itemsize)
        return staged <= chip.tcm_bytes and held + staged * (not chip.register_bytes) <= working_bytes(chip)

    def estimate_ns(blocks: tuple[int, ...]) -> float:
        bm, bn, bk = blocks
        tiles = cdiv(m, bm) * cdiv(n, bn)
        cells = cdiv(min(bm, m), chip.matrix.rows) * cdiv(min(bn, n), chip.matrix.cols)
        matrix = cdiv(cells, chip.matrix.count) * k / chip.matrix_rate(itemsize) / chip.matrix.sustained
        dma = (min(bm, m) + min(bn, n)) * k * itemsize / chip.dma.bytes_per_cycle
        per_pe_ns = cdiv(tiles, chip.pe.count) * (max(matrix, dma) + 20 * cdiv(k, bk)) / chip.clock_ghz
        moved = (m * cdiv(n, bn) + n * cdiv(m, bm)) * k * itemsize
        memory_ns = moved / (
            chip.cache.bandwidth_gb_s if chip.cache.size_mib else chip.hbm.sustained_bytes_per_ns
        )
        return max(per_pe_ns, memory_ns) + 0.05 * memory_ns

    candidates = list(product(*sides))
    return min(filter(fits, candidates), key=estimate_ns, default=candidates[0])
