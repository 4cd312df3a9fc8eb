//! The specification's tables of types.

/// A type, or a width, for which a routine has a form.
#[derive(Clone, Copy)]
pub struct Type {
    /// What stands in a routine's name.
    pub name: &'static str,
    pub c: &'static str,
    /// The type that `c` is another name of on 64-bit Linux. A generic selection may list it only once.
    pub basic: &'static str,
    pub rust: &'static str,
}

const fn basic(name: &'static str, c: &'static str, rust: &'static str) -> Type {
    Type { name, c, basic: c, rust }
}

const fn alias(name: &'static str, c: &'static str, of: Type) -> Type {
    Type { name, c, ..of }
}

const CHAR: Type = basic("char", "char", "c_char");
const SCHAR: Type = basic("schar", "signed char", "i8");
const SHORT: Type = basic("short", "short", "i16");
const INT: Type = basic("int", "int", "i32");
const LONG: Type = basic("long", "long", "i64");
const LONGLONG: Type = basic("longlong", "long long", "i64");
const UCHAR: Type = basic("uchar", "unsigned char", "u8");
const USHORT: Type = basic("ushort", "unsigned short", "u16");
const UINT: Type = basic("uint", "unsigned int", "u32");
const ULONG: Type = basic("ulong", "unsigned long", "u64");
const ULONGLONG: Type = basic("ulonglong", "unsigned long long", "u64");

/// The integers of 32 and 64 bits that have bitwise atomics.
pub const BITWISE: &[Type] = &[
    UINT,
    ULONG,
    ULONGLONG,
    alias("int32", "int32_t", INT),
    alias("int64", "int64_t", LONG),
    alias("uint32", "uint32_t", UINT),
    alias("uint64", "uint64_t", ULONG),
];

/// The other integers of 32 and 64 bits.
pub const PLAIN: &[Type] =
    &[INT, LONG, LONGLONG, alias("size", "size_t", ULONG), alias("ptrdiff", "ptrdiff_t", LONG)];

pub const SHORTS: &[Type] = &[SHORT, USHORT];

/// The remaining integers.
pub const NARROW: &[Type] = &[
    CHAR,
    SCHAR,
    UCHAR,
    alias("int8", "int8_t", SCHAR),
    alias("int16", "int16_t", SHORT),
    alias("uint8", "uint8_t", UCHAR),
    alias("uint16", "uint16_t", USHORT),
];

pub const FLOATS: &[Type] = &[basic("float", "float", "f32"), basic("double", "double", "f64")];

pub const LONG_DOUBLE: Type = basic("longdouble", "long double", "LongDouble");

pub const COMPLEX: &[Type] = &[
    basic("complexf", "float _Complex", "ComplexFloat"),
    basic("complexd", "double _Complex", "ComplexDouble"),
];

pub const MEM: Type = basic("mem", "void", "u8");

/// Widths in bits. Their elements need no alignment.
pub const SIZES: &[Type] = &[
    basic("8", "void", "u8"),
    basic("16", "void", "[u8; 2]"),
    basic("32", "void", "[u8; 4]"),
    basic("64", "void", "[u8; 8]"),
    basic("128", "void", "[u8; 16]"),
];

/// For a routine that has one form only.
pub const NONE: Type = basic("", "void", "u8");
