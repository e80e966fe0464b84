/* Prints, from one CPython's own headers, the numbers that runtimes/cpython/versions.py holds. */
#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#include <stddef.h>

#include "internal/pycore_interp.h"
#include "internal/pycore_runtime.h"
#if PY_MINOR_VERSION >= 14
#include "internal/pycore_interpframe.h"
#elif PY_MINOR_VERSION >= 11
#include "internal/pycore_frame.h"
#endif

#define SHOW(name, value) printf("%s %lu\n", #name, (unsigned long)(value))
#define AT(name, type, member) SHOW(name, offsetof(type, member))

int main(void)
{
	SHOW(minor, PY_MINOR_VERSION);
	AT(thread_id, PyThreadState, thread_id);
#if PY_MINOR_VERSION == 10
	AT(interpreters_head, _PyRuntimeState, interpreters.head);
	AT(threads_head, PyInterpreterState, tstate_head);
	AT(thread_frame, PyThreadState, frame);
	AT(frame_previous, PyFrameObject, f_back);
	AT(frame_code, PyFrameObject, f_code);
	AT(frame_instruction, PyFrameObject, f_lasti);
#else
#if PY_MINOR_VERSION <= 12
	AT(interpreters_head, _PyRuntimeState, interpreters.head);
	AT(threads_head, PyInterpreterState, threads.head);
	AT(thread_frame, PyThreadState, cframe);
	AT(cframe_frame, _PyCFrame, current_frame);
	AT(frame_code, _PyInterpreterFrame, f_code);
	AT(frame_instruction, _PyInterpreterFrame, prev_instr);
#else
	AT(thread_frame, PyThreadState, current_frame);
	AT(frame_code, _PyInterpreterFrame, f_executable);
	AT(frame_instruction, _PyInterpreterFrame, instr_ptr);
	SHOW(INLINE_VALUES, Py_TPFLAGS_INLINE_VALUES);
#endif
#if PY_MINOR_VERSION == 11
	AT(frame_kind, _PyInterpreterFrame, is_entry);
#else
	AT(frame_kind, _PyInterpreterFrame, owner);
	SHOW(MANAGED_WEAKREF, Py_TPFLAGS_MANAGED_WEAKREF);
#endif
	AT(frame_previous, _PyInterpreterFrame, previous);
	AT(co_qualname, PyCodeObject, co_qualname);
	AT(co_code_adaptive, PyCodeObject, co_code_adaptive);
	SHOW(MANAGED_DICT, Py_TPFLAGS_MANAGED_DICT);
#endif
	AT(co_firstlineno, PyCodeObject, co_firstlineno);
	AT(co_filename, PyCodeObject, co_filename);
	AT(co_linetable, PyCodeObject, co_linetable);
	AT(ht_cached_keys, PyHeapTypeObject, ht_cached_keys);
	SHOW(ascii_header, sizeof(PyASCIIObject));
	SHOW(compact_header, sizeof(PyCompactUnicodeObject));

	AT(OB_TYPE, PyObject, ob_type);
	SHOW(OBJECT_HEADER, sizeof(PyObject));
	SHOW(GC_HEADER, sizeof(PyGC_Head));
	AT(TP_NAME, PyTypeObject, tp_name);
	AT(TP_BASICSIZE, PyTypeObject, tp_basicsize);
	AT(TP_ITEMSIZE, PyTypeObject, tp_itemsize);
	AT(TP_FLAGS, PyTypeObject, tp_flags);
	AT(TP_WEAKLISTOFFSET, PyTypeObject, tp_weaklistoffset);
	AT(TP_MEMBERS, PyTypeObject, tp_members);
	AT(TP_BASE, PyTypeObject, tp_base);
	AT(TP_DICTOFFSET, PyTypeObject, tp_dictoffset);
	AT(MA_KEYS, PyDictObject, ma_keys);
	AT(MA_VALUES, PyDictObject, ma_values);
	SHOW(HEAP_TYPE, Py_TPFLAGS_HEAPTYPE);
	SHOW(HAVE_GC, Py_TPFLAGS_HAVE_GC);
	SHOW(IS_INT, Py_TPFLAGS_LONG_SUBCLASS);
	SHOW(IS_LIST, Py_TPFLAGS_LIST_SUBCLASS);
	SHOW(IS_TUPLE, Py_TPFLAGS_TUPLE_SUBCLASS);
	SHOW(IS_BYTES, Py_TPFLAGS_BYTES_SUBCLASS);
	SHOW(IS_STR, Py_TPFLAGS_UNICODE_SUBCLASS);
	SHOW(IS_DICT, Py_TPFLAGS_DICT_SUBCLASS);
	SHOW(IS_TYPE, Py_TPFLAGS_TYPE_SUBCLASS);
	return 0;
}
