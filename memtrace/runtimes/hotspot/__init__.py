"""HotSpot, the JVM of OpenJDK: methods, lines, classes and fields from the JVM's own tables.

bpf/hotspot.c reads the words that identify a sample's frames and object. runtime.py is the entry
point, and turns those words into names with the help of the other modules:

- vmstructs.py finds the JVM's structures, and settings.py passes their offsets to BPF.
- classes.py, constant_pool.py and methods.py read class metadata; encodings.py decodes its streams.
- code_cache.py reads compiled methods. anchors.py, bytecode.py and positions.py find the bytecode
  that one of their instructions came from.
- layouts.py describes a class's objects, and origins.py tells the application from its libraries.
"""
