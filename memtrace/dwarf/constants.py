"""The constants of the DWARF standard that memtrace uses, under their names in dwarf.h."""


class DwTag:
    """DW_TAG_*: the kinds of debugging information entry."""

    ARRAY_TYPE = 0x01
    CLASS_TYPE = 0x02
    ENUMERATION_TYPE = 0x04
    FORMAL_PARAMETER = 0x05
    LEXICAL_BLOCK = 0x0B
    MEMBER = 0x0D
    POINTER_TYPE = 0x0F
    STRING_TYPE = 0x12
    SUBROUTINE_TYPE = 0x15
    TYPEDEF = 0x16
    UNION_TYPE = 0x17
    VARIANT = 0x19
    COMMON_BLOCK = 0x1A
    INHERITANCE = 0x1C
    INLINED_SUBROUTINE = 0x1D
    MODULE = 0x1E
    PTR_TO_MEMBER_TYPE = 0x1F
    SUBRANGE_TYPE = 0x21
    BASE_TYPE = 0x24
    SUBPROGRAM = 0x2E
    TEMPLATE_TYPE_PARAMETER = 0x2F
    VARIANT_PART = 0x33
    VARIABLE = 0x34
    NAMESPACE = 0x39
    IMPORTED_UNIT = 0x3D
    CALL_SITE = 0x48
    GNU_FORMAL_PARAMETER_PACK = 0x4108
    GNU_CALL_SITE = 0x4109

    COMPILE_UNIT = 0x11
    UNITS = frozenset({0x11, 0x3C, 0x41, 0x4A})  # compile, partial, type and skeleton units
    RECORDS = frozenset({0x13, CLASS_TYPE, UNION_TYPE})  # 0x13 is structure_type
    POINTERS = frozenset({POINTER_TYPE, 0x10, 0x42})  # with lvalue and rvalue references
    # const, packed, volatile, restrict, shared, atomic and immutable
    QUALIFIERS = frozenset({0x26, 0x2D, 0x35, 0x37, 0x40, 0x47, 0x4B})


class DwAt:
    """DW_AT_*: the attributes of an entry."""

    LOCATION, BYTE_SIZE, BIT_OFFSET, BIT_SIZE, STMT_LIST = 0x02, 0x0B, 0x0C, 0x0D, 0x10
    LOW_PC, LANGUAGE, IMPORT, COMP_DIR, CONTAINING_TYPE = 0x11, 0x13, 0x18, 0x1B, 0x1D
    LOWER_BOUND, UPPER_BOUND, ABSTRACT_ORIGIN, COUNT = 0x22, 0x2F, 0x31, 0x37
    DATA_MEMBER_LOCATION, DECL_FILE, DECL_LINE, DECLARATION = 0x38, 0x3A, 0x3B, 0x3C
    ENCODING, EXTERNAL, FRAME_BASE, SPECIFICATION, TYPE = 0x3E, 0x3F, 0x40, 0x47, 0x49
    DATA_LOCATION, CALL_FILE, CALL_LINE, SIGNATURE = 0x50, 0x58, 0x59, 0x69
    DATA_BIT_OFFSET, LINKAGE_NAME, DWO_NAME, CALL_RETURN_PC = 0x6B, 0x6E, 0x76, 0x7D
    CALL_ORIGIN, NORETURN, ALIGNMENT = 0x7F, 0x87, 0x88
    MIPS_LINKAGE_NAME, GNU_DWO_NAME = 0x2007, 0x2130


class DwOp:
    """DW_OP_*: the operations of a location expression."""

    ADDR, DEREF, CONST1U, CONSTS, MINUS, MUL, NEG = 0x03, 0x06, 0x08, 0x11, 0x1C, 0x1E, 0x1F
    PLUS, PLUS_UCONST, SHL, LIT0, REG0, BREG0, REGX = 0x22, 0x23, 0x24, 0x30, 0x50, 0x70, 0x90
    FBREG, PIECE, FORM_TLS_ADDRESS, CALL_FRAME_CFA = 0x91, 0x93, 0x9B, 0x9C
    BIT_PIECE, STACK_VALUE, ADDRX, CONSTX, GNU_PUSH_TLS_ADDRESS = 0x9D, 0x9F, 0xA1, 0xA2, 0xE0
    ENTRY_VALUE, GNU_ENTRY_VALUE = 0xA3, 0xF3


class DwLang:
    """DW_LANG_*: the source language of a unit."""

    C_DIALECTS = frozenset({0x01, 0x02, 0x0C, 0x1D, 0x2C})
    FORTRAN_DIALECTS = frozenset({0x07, 0x08, 0x0E, 0x22, 0x23, 0x2D})
    GO, RUST, ASSEMBLY = 0x16, 0x1C, 0x8001


FLOAT_ENCODINGS = frozenset({0x03, 0x04})  # DW_ATE_complex_float and DW_ATE_float
