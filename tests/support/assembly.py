"""Assembling Intel-syntax snippets with GNU as, for the tests that analyse machine code."""

import subprocess


def assemble(source, folder):
    """The machine code, and the offset of each label."""
    text = f".intel_syntax noprefix\n{source}\n"
    subprocess.run(["as", "-o", "a.o"], input=text, text=True, cwd=folder, check=True)
    subprocess.run(["objcopy", "-O", "binary", "-j", ".text", "a.o", "a"], cwd=folder, check=True)
    symbols = subprocess.check_output(["nm", "--quiet", "a.o"], text=True, cwd=folder).splitlines()
    labels = {name: int(offset, 16) for offset, _, name in map(str.split, symbols)}
    return (folder / "a").read_bytes(), labels
