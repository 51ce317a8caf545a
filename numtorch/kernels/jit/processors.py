"""What LLVM knows of processors by name, which llvmlite has no call for.

LLVM lists the names only on stderr, and ends the process at one that it cannot use. So this file also runs as a script,
which is asked in a process of its own and imports nothing of numtorch.
"""

from __future__ import annotations

import difflib
import re
import subprocess
import sys

import llvmlite.binding as llvm

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# The features that a kernel can gain from. Virtual machines often hide others, such as `pku`, so those are turned off.
_USEFUL = ("64bit", "cmov", "cx8", "sse", "ssse3", "avx", "fma", "f16c", "bmi", "lzcnt", "popcnt", "movbe", "gfni")


def _ask(triple: str, name: str, *features: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, "-P", __file__, triple, name, *features], capture_output=True, text=True)


def _names(triple: str) -> list[str]:
    answer = _ask(triple, "help")
    answer.check_returncode()
    return re.findall(r"^  (\S+) +- Select the ", answer.stderr, re.MULTILINE)


def features_of(name: str) -> list[str]:
    """The features that kernels for a processor of this machine's architecture may use."""
    if not llvm.get_process_triple().startswith("x86_64"):
        if name != "generic":
            raise ValueError(
                f"cannot compile for {name!r} here: on Arm the one name is 'generic', which every 64-bit Arm runs, "
                "because LLVM detects too few features there to prove that another is safe"
            )
        return []
    if name not in (names := _names(_X86)):
        if name in _names(_ARM):
            raise ValueError(f"{name!r} is an Arm processor and this machine is x86-64; warm up on an Arm machine")
        similar = difflib.get_close_matches(name.lower(), names) or ["x86-64-v3", "x86-64-v4", "haswell", "znver4"]
        raise ValueError(f"unknown processor {name!r}; names are LLVM's, such as {', '.join(similar)}")
    answer = _ask(_X86, name, *sorted(each for each in llvm.get_host_cpu_features() if each.startswith(_USEFUL)))
    if "64-bit code requested" in answer.stderr:
        raise ValueError(f"{name!r} is not a 64-bit processor")
    answer.check_returncode()
    return answer.stdout.split()


def _print_present(triple: str, name: str, *features: str) -> None:
    """LLVM inlines a function that asks for a feature only into one whose processor has it."""
    llvm.initialize_all_targets()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=name)
    source = f'target triple = "{triple}"\ndeclare void @effect()\n'
    for feature in features:
        source += f'define void @"needs {feature}"() "target-features"="+{feature}" {{ call void @effect() ret void }}'
        source += f'define void @"{feature}"() {{ call void @"needs {feature}"() ret void }}\n'
    module = llvm.parse_assembly(source)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    print(*(feature for feature in features if "needs" not in str(module.get_function(feature))))


if __name__ == "__main__":
    _print_present(*sys.argv[1:])
