"""The results as Markdown."""

from __future__ import annotations

from typing import Any

Side = dict[str, Any]


def _both(result: dict[str, Side], key: str, pattern: str, scale: float = 1) -> str:
    sides = [result.get(side, {}) for side in ("ingot", "peer")]
    return " / ".join(pattern.format(side[key] * scale) if key in side else "-" for side in sides)


def _speedup(result: dict[str, Side], key: str, side: str = "ingot") -> str:
    ours, theirs = result[side].get(key), result["peer"].get(key)
    return f"{theirs / ours:.2f}" if ours and theirs else "-"


def _row(result: dict[str, Any]) -> dict[str, str]:
    ours = result["ingot"]
    error = _both(result, "error", "{:.1e}")
    return {
        "Workload": result["title"],
        "Time (ms)": _both(result, "ms", "{:.3f}"),
        "Speedup": _speedup(result, "ms"),
        "Speedup, back to back": _speedup(result, "burst_ms"),
        "Error": error if ours.get("accurate", True) else f"{error} **too large**",
        "Launches": str(ours.get("launches", "-")),
        "Memory (MB)": _both(result, "memory_bytes", "{:.0f}", 1e-6),
        "Compile (s)": _both(result, "compile_s", "{:.0f}"),
        "First call (ms)": f"{ours['first_call_ms']:.1f}" if "first_call_ms" in ours else "-",
    }


def table(rows: list[dict[str, str]]) -> list[str]:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return ["| " + " | ".join(cells) + " |" for cells in lines]


def markdown(machine: dict[str, str], results: dict[str, Any]) -> str:
    lines = [", ".join(f"{key}: {value}" for key, value in machine.items()), ""]
    lines += table([_row(result) for result in results.values()])
    lines += [
        "",
        "Pairs are Ingot / torch.compile. Times are medians of single calls. Errors are relative L2 against",
        "PyTorch in fp32. The workloads compile side by side, and share the cores.",
        "",
    ]
    for result in results.values():
        ours = result["ingot"]
        if "new_shape_next_ms" in ours:
            lines.append(
                f"- {result['title']}: the first call at {ours['new_shape']} takes "
                f"{ours['new_shape_first_ms']:.2f} ms, and the next {ours['new_shape_next_ms']:.2f} ms."
            )
        if "ms" in (ampere := result.get("sm_80", {})):
            lines.append(
                f"- {result['title']}, with the sm_80 kernels: {ampere['ms']:.3f} ms, a speedup of "
                f"{_speedup(result, 'ms', 'sm_80')}, error {ampere['error']:.1e}."
            )
        if "ms" in (onnx := result.get("onnx", {})):
            lines.append(
                f"- {result['title']}, from ONNX: {onnx['ms']:.3f} ms in {onnx['launches']} launches."
            )
        if spilled := ours.get("spilled_bytes", 0) + ampere.get("spilled_bytes", 0):
            lines.append(f"- {result['title']}: its kernels spill {spilled} bytes of registers.")
        for side in ("ingot", "peer"):
            if "failure" in result[side]:
                lines.append(f"- {result['title']}: {side} failed. {result[side]['failure'].splitlines()[0]}")
    return "\n".join(lines).rstrip() + "\n"
