"""Runs the code blocks of a page in order, in the current folder, as a reader would.

A block runs if its fence names a language and nothing else. So output has a bare fence, and what cannot run
has a word after its language, as in "```cpp fragment".

What a page takes for granted, such as `module` or model.onnx, comes from doc_stand_ins.py.
"""

import asyncio
import contextlib
import dataclasses
import http.server
import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
import threading
from pathlib import Path
from unittest import mock

import pytest

import doc_stand_ins
import ingot
from ingot._cli import main

ROOT = Path(__file__).parents[3]
PREFIX = Path(ingot._core.__file__).parent
DEFAULT_ADDRESS = re.compile(r"(127\.0\.0\.1|localhost):8000")

C_PROGRAM = """#include <stdio.h>
#include <stdlib.h>
#include <ingot/ingot.h>
#define INGOT_DEVICE INGOT_HOST
{includes}
int main(void) {{
  enum {{ batch = 2 }};
  static uint16_t x[batch * 768], y[batch * 768];
  void* stream = NULL;
{body}
  return fputs(ingot_last_error(), stderr), *ingot_last_error() != 0;
}}
"""

CPP_PROGRAM = """#include <cstring>
{includes}
ingot::HostTensor zeros(std::vector<int64_t> shape) {{
  auto tensor = ingot::HostTensor::allocate(ingot::DType::F32, shape);
  std::memset(tensor.data.get(), 0, tensor.bytes());
  return tensor;
}}
int main() {{
  const auto weight = zeros({{16, 768}}), input = zeros({{2, 768}});
{body}
}}
"""

CMAKE_PROJECT = """cmake_minimum_required(VERSION 3.25)
project(app C)
add_executable(app {root}/examples/run_model.c)
{body}"""


@dataclasses.dataclass(frozen=True)
class Block:
    language: str
    code: str
    line: int


def blocks_of(text):
    found = re.finditer(r"^ *```([^\n]*)\n(.*?)^ *```$", text, re.DOTALL | re.MULTILINE)
    return [
        Block(match[1].strip(), textwrap.dedent(match[2]), text.count("\n", 0, match.start(2)))
        for match in found
        if len(match[1].split()) == 1 and match[1] != "text"
    ]


def commands_of(script):
    """The words of each command."""
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        while words:
            end = words.index("&&") if "&&" in words else len(words)
            yield words[:end]
            words = words[end + 1 :]


def check_pip(words):
    declared = (ROOT / "pyproject.toml").read_text()
    for extra in ",".join(re.findall(r"\[(.*?)\]", " ".join(words))).split(","):
        assert not extra or f"\n{extra} = [" in declared, f"there is no extra '{extra}'"


def check_make(words):
    declared = re.search(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
    assert {word for word in words if "=" not in word} <= set(declared)


def check_cmake(words):
    presets = json.loads((ROOT / "CMakePresets.json").read_text())
    names = [each["name"] for each in presets["buildPresets" if "--build" in words else "configurePresets"]]
    assert "--preset" not in words or words[words.index("--preset") + 1] in names


def check_script(words):
    source = (ROOT / words[0]).read_text()
    for option in (word.partition("=")[0] for word in words if word.startswith("--")):
        assert f'"{option}"' in source, f"{words[0]} has no option {option}"


def check_paths(words):
    for word in words:
        assert not word.startswith("tests/") or (ROOT / word.partition("::")[0]).exists()


# These install, build, test or benchmark the checkout. They are not run, but what they name must exist.
CHECKS = {
    "pip": check_pip,
    "make": check_make,
    "cmake": check_cmake,
    "python": check_script,
    "pytest": check_paths,
}
SETUP = {"sudo", ".", "source", "git", "cd"}


class Reader(contextlib.ExitStack):
    def __init__(self, page):
        super().__init__()
        self._page, self._names, self._address = page, {"__name__": "examples"}, None

    def run(self, block):
        runners = {
            "python": self._python,
            "sh": self._shell,
            "c": self._c,
            "cpp": self._c,
            "cmake": self._cmake,
        }
        assert block.language in runners, f"nothing runs {block.language}; mark the block as a fragment"
        doc_stand_ins.write_files(block.code, block.language)
        runners[block.language](block)

    def _to_own_server(self, text):
        assert self._address or not DEFAULT_ADDRESS.search(text), "no earlier block runs `ingot serve`"
        return DEFAULT_ADDRESS.sub(self._address or "", text)

    def _python(self, block):
        code = compile("\n" * block.line + self._to_own_server(block.code), str(self._page), "exec")
        self._names.update(doc_stand_ins.names_for(block.code) | self._names)
        with doc_stand_ins.no_downloads(block.code):
            exec(code, self._names)

    def _shell(self, block):
        for program, *words in commands_of(block.code):
            if [program, *words[:1]] == ["ingot", "serve"]:
                self._serve(words)
            elif program == "ingot":
                self._ingot(words)
            elif program == "curl":
                words = list(map(self._to_own_server, words))
                assert any(self._address in word for word in words), "it must ask the page's own server"
                subprocess.run(["curl", "--fail-with-body", "--silent", "--noproxy", "*", *words], check=True)
            elif program not in SETUP:
                assert program in CHECKS, f"nothing runs or checks '{program}'"
                CHECKS[program](words)

    def _ingot(self, words):
        with contextlib.ExitStack() as stack:
            if words[-2:-1] == [">"]:
                stack.enter_context(contextlib.redirect_stdout(stack.enter_context(open(words[-1], "w"))))
                words = words[:-2]
            assert main(words) == 0, shlex.join(words)

    def _serve(self, words):
        """Ray is slow to start and has tests of its own, so a plain server on a free port stands in."""
        from ingot._integrations.serve import cluster, command
        from ingot._integrations.serve.gateway import Gateway, Limits
        from serve_replicas import Replicas

        with (
            mock.patch.multiple(cluster, connected=contextlib.nullcontext, require_ray=mock.Mock()),
            mock.patch.object(command, "_check_port"),
            mock.patch.object(command, "_serve") as serve,
            mock.patch("signal.signal"),
        ):
            self._ingot(words)
        _, name, source, batching = serve.call_args.args
        gateway = Gateway(name, source, batching, Limits(1 << 20, 8, 600), Replicas(source))

        class Handler(http.server.BaseHTTPRequestHandler):
            def answer(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                headers = [(key.lower().encode(), value.encode()) for key, value in self.headers.items()]
                scope = {"path": self.path, "method": self.command, "headers": headers}
                receive = mock.AsyncMock(return_value={"type": "http.request", "body": body})
                response = asyncio.run(gateway.respond(scope, receive))
                self.send_response(response.status)
                for header in {**response.headers, "Content-Length": len(response.body)}.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(response.body)

            do_GET = do_POST = answer

        server = self.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.callback(server.shutdown)
        self._address = f"127.0.0.1:{server.server_port}"

    def _c(self, block):
        lines = block.code.splitlines()
        includes = "\n".join(line for line in lines if line.startswith("#include"))
        body = "\n".join(line for line in lines if not line.startswith("#include"))
        template, compiler, libraries = {
            "c": (C_PROGRAM, ["cc", "-std=c99", "-Werror"], ["runtime"]),
            "cpp": (CPP_PROGRAM, ["c++", "-std=c++20"], ["compiler", "ir", "runtime"]),
        }[block.language]
        source = Path(f"app.{block.language}")
        source.write_text(
            block.code if "int main(" in body else template.format(includes=includes, body=body)
        )
        flags = [f"-I{ROOT / 'include'}", f"-L{PREFIX / 'lib'}", *(f"-lingot_{name}" for name in libraries)]
        subprocess.run([*compiler, source, *flags, "-o", "app"], check=True)
        nvrtc = [Path(folder, "nvidia/cu13/lib") for folder in sys.path]
        folders = [PREFIX / "lib", *filter(Path.exists, nvrtc), *filter(None, [os.getenv("LD_LIBRARY_PATH")])]
        subprocess.run("./app", check=True, env=os.environ | {"LD_LIBRARY_PATH": ":".join(map(str, folders))})

    def _cmake(self, block):
        if not (PREFIX / "include").exists():
            pytest.skip("it was not installed by pip")
        Path("CMakeLists.txt").write_text(CMAKE_PROJECT.format(root=ROOT, body=block.code))
        subprocess.run(["cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={PREFIX}"], check=True)
        subprocess.run(["cmake", "--build", "build"], check=True)
