"""CPython 3.10 to 3.14: the Python frames of a sample, and the object that it accessed.

runtime.py    recognizes the version, and tells bpf/cpython.c where to read
versions.py   all that differs between the versions
code.py       from a code object and an instruction to a function and a line
classes.py    from a type object to its name and attributes
strings.py    reads str and bytes objects
"""
