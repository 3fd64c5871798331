"""`ingot inspect`."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from .. import _core
from .._runtime.errors import FileError, InputError
from .._runtime.files import path_text, write_file
from .._runtime.model import Model
from .._tools import page
from .._tools.contents import contents_of
from .arguments import add_entry, add_json, entry_of, positive_integer
from .outputs import MODELS, bytes_text, check_output, print_json, shown, shown_lines, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a .ingot file")
    add_entry(parser)
    views = parser.add_mutually_exclusive_group()
    views.add_argument(
        "--source",
        nargs="?",
        type=positive_integer,
        const=0,
        metavar="N",
        help="print launch N's source, or all",
    )
    views.add_argument("--graph", action="store_true", help="print the optimised graph")
    views.add_argument(
        "--html", nargs="?", const="", metavar="FILE", help="write one page; by default beside the model"
    )
    parser.add_argument("--profile", metavar="FILE", help="for --html: the output of `ingot profile --json`")
    add_json(parser)


def _port_text(port: dict[str, Any]) -> str:
    return f"{port['name']}: {port['dtype']} [{', '.join(map(str, port['shape']))}]"


def _state_lines(ports: list[dict[str, Any]]) -> list[str]:
    """Tensors that differ only in the number of their layer share a line."""
    alike: dict[str, list[dict[str, Any]]] = {}
    for port in ports:
        pattern = re.sub(r"\.\d+\.", ".*.", port["name"])
        alike.setdefault(_port_text({**port, "name": pattern}), []).append(port)
    return [f"{text}, {len(x)} times" if len(x) > 1 else _port_text(x[0]) for text, x in alike.items()]


def _overview(contents: dict[str, Any]) -> str:
    rows = [("target", contents["target"])]
    if generation := contents["generation"]:
        rows.append(
            ("generates", f"up to {generation['tokens']} tokens, in batches of up to {generation['batch']}")
        )
    if others := [name for name in contents["entries"] if name != contents["entry"]]:
        rows.append(("entry", f"{contents['entry']}; --entry shows {', '.join(others)}"))
    rows += [("dimension", f"{name}: {low} to {high}") for name, (low, high) in contents["dims"].items()]
    rows += [("guard", guard) for guard in contents["guards"]]
    for role in ("input", "output"):
        rows += [(role, _port_text(port)) for port in contents[f"{role}s"]]
    rows += [("state", line) for line in _state_lines(contents["state"])]
    rows.append(("weights", f"{len(contents['weights'])} tensors, {contents['weight_elements']:,} elements"))
    if contents["target"] == "cpu":
        return table(rows)
    memory = {name: bytes_text(count) for name, count in contents["memory"].items()}
    rows += [
        ("memory", f"{memory['weights']} of weights, and {memory['scratch']} while they load"),
        ("", f"{memory['arena']} of arena, for a peak of {memory['peak_live']} live"),
        *([("", f"{memory['state']} of state")] if contents["memory"]["state"] else []),
        ("launches", f"{len(contents['launches'])} at the largest shape"),
    ]
    for launch in contents["launches"]:
        rows.append((f"{launch['number']:>8}", ": ".join([*launch["layers"][:1], launch["summary"]])))
    return table(rows)


def _sources(model: Model, number: int) -> dict[str, list[int]]:
    """Of one launch, counted from 1; or with 0, of each distinct kernel. Each with its launches."""
    kernels = model.kernels
    if number > len(kernels) or not kernels:
        raise InputError(f"there is no source to show: this {model.target} model has {len(kernels)} launches")
    launches: dict[str, list[int]] = {}
    for each, kernel in enumerate(kernels, 1):
        if number in (0, each):
            launches.setdefault(kernel.source, []).append(each)
    return launches


def _read_profile(path: str) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise FileError(f"cannot read '{path}' as the output of `ingot profile --json`: {reason}") from error


def _write_page(model: Model, options: argparse.Namespace) -> str:
    output = options.html or str(Path(options.model).with_suffix(".html"))
    check_output(output, "--html", filter(None, [options.model, options.profile]), MODELS)
    profile = _read_profile(options.profile) if options.profile else None
    if not options.entry and isinstance(profile, dict) and profile.get("entry") in model.entries:
        model = model.entry(profile["entry"])
    write_file(output, page.render(model, Path(options.model).name, profile).encode())
    return output


def run(options: argparse.Namespace) -> None:
    if options.profile and options.html is None:
        raise InputError("--profile adds times to the page; give --html with it")
    model = entry_of(Model(_core.load_without_device(path_text(options.model))), options.entry)
    report: dict[str, Any]
    if options.html is not None:
        report = {"file": _write_page(model, options)}
        text = f"wrote {shown(report['file'])}"
    elif options.source is not None:
        sources = _sources(model, options.source).items()
        report = {"sources": [{"launches": numbers, "source": source} for source, numbers in sources]}
        text = "\n".join(f"// Launch {', '.join(map(str, numbers))}\n{source}" for source, numbers in sources)
    elif options.graph:
        report, text = {"graph": model.graph_text}, model.graph_text
    else:
        report = contents_of(model)
        text = _overview(report)
    if options.json:
        print_json(report)
    else:
        print(shown_lines(text))
