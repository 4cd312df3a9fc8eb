//! The few declarations of `pmix.h` that are needed. They are the same from PMIx 2 on.

use std::ffi::{CStr, c_char, c_int, c_void};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

pub(super) const SUCCESS: c_int = 0;
pub(super) const OPERATION_SUCCEEDED: c_int = -157;
pub(super) const BOOL: u16 = 1;
pub(super) const UINT32: u16 = 14;
pub(super) const BYTE_OBJECT: u16 = 27;
pub(super) const GLOBAL: u8 = 3;
pub(super) const RANK_WILDCARD: u32 = u32::MAX - 1;
pub(super) const JOB_SIZE: &CStr = c"pmix.job.size";
pub(super) const COLLECT_DATA: &CStr = c"pmix.collect";

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Proc {
    pub(super) nspace: [u8; 256],
    pub(super) rank: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct ByteObject {
    pub(super) bytes: *const u8,
    pub(super) size: usize,
}

#[repr(C)]
pub(super) union Data {
    pub(super) flag: bool,
    pub(super) uint32: u32,
    pub(super) bo: ByteObject,
    /// The size of the largest member.
    pub(super) whole: [usize; 3],
}

#[repr(C)]
pub(super) struct Value {
    pub(super) kind: u16,
    pub(super) data: Data,
}

#[repr(C)]
pub(super) struct Info {
    pub(super) key: [u8; 512],
    pub(super) flags: u32,
    pub(super) value: Value,
}

type Callback = unsafe extern "C" fn(c_int, *mut c_void);
type ValueCallback = unsafe extern "C" fn(c_int, *mut Value, *mut c_void);

pub(super) struct Api {
    pub(super) init: unsafe extern "C" fn(*mut Proc, *mut Info, usize) -> c_int,
    pub(super) finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    pub(super) put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    pub(super) commit: unsafe extern "C" fn() -> c_int,
    pub(super) fence_nb: unsafe extern "C" fn(
        *const Proc,
        usize,
        *const Info,
        usize,
        Callback,
        *mut c_void,
    ) -> c_int,
    pub(super) get_nb: unsafe extern "C" fn(
        *const Proc,
        *const c_char,
        *const Info,
        usize,
        ValueCallback,
        *mut c_void,
    ) -> c_int,
    pub(super) error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Api {
    /// Loads the library for good, as its thread runs until the process exits.
    pub(super) fn load() -> Result<Self, libloading::Error> {
        // SAFETY: libpmix's initialisers are harmless, and the types are those of pmix.h. Its
        // plug-ins need its symbols to be global.
        unsafe {
            let library = Library::open(Some("libpmix.so.2"), RTLD_NOW | RTLD_GLOBAL)?;
            let library = std::mem::ManuallyDrop::new(library);
            Ok(Self {
                init: *library.get(b"PMIx_Init")?,
                finalize: *library.get(b"PMIx_Finalize")?,
                put: *library.get(b"PMIx_Put")?,
                commit: *library.get(b"PMIx_Commit")?,
                fence_nb: *library.get(b"PMIx_Fence_nb")?,
                get_nb: *library.get(b"PMIx_Get_nb")?,
                error_string: *library.get(b"PMIx_Error_string")?,
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;
    use std::process::Command;

    use super::*;

    #[test]
    fn the_declarations_match_the_installed_header() {
        let flags = Command::new("pkg-config").args(["--cflags", "pmix"]).output();
        let Some(flags) = flags.ok().filter(|output| output.status.success()) else {
            return photon_testkit::missing("libpmix-dev");
        };
        let facts = [
            ("sizeof(pmix_proc_t)", size_of::<Proc>() as i64),
            ("offsetof(pmix_proc_t, rank)", offset_of!(Proc, rank) as i64),
            ("sizeof(pmix_value_t)", size_of::<Value>() as i64),
            ("sizeof(pmix_data_type_t)", size_of_val(&BOOL) as i64),
            ("offsetof(pmix_value_t, data)", offset_of!(Value, data) as i64),
            ("offsetof(pmix_byte_object_t, size)", offset_of!(ByteObject, size) as i64),
            ("sizeof(pmix_info_t)", size_of::<Info>() as i64),
            ("offsetof(pmix_info_t, flags)", offset_of!(Info, flags) as i64),
            ("offsetof(pmix_info_t, value)", offset_of!(Info, value) as i64),
            ("sizeof(pmix_scope_t)", size_of_val(&GLOBAL) as i64),
            ("PMIX_SUCCESS", SUCCESS.into()),
            ("PMIX_OPERATION_SUCCEEDED", OPERATION_SUCCEEDED.into()),
            ("PMIX_BOOL", BOOL.into()),
            ("PMIX_UINT32", UINT32.into()),
            ("PMIX_BYTE_OBJECT", BYTE_OBJECT.into()),
            ("PMIX_GLOBAL", GLOBAL.into()),
            ("PMIX_RANK_WILDCARD", RANK_WILDCARD.into()),
            (&format!("__builtin_strcmp(PMIX_JOB_SIZE, {JOB_SIZE:?})"), 0),
            (&format!("__builtin_strcmp(PMIX_COLLECT_DATA, {COLLECT_DATA:?})"), 0),
        ];
        let claims = facts.map(|(expression, value)| format!("({expression}) == {value}"));
        let flags = String::from_utf8_lossy(&flags.stdout);
        let flags: Vec<_> = flags.split_whitespace().chain(["-w"]).collect();
        photon_testkit::headers::check("#include <pmix.h>", &flags, &claims)
            .unwrap_or_else(|complaints| panic!("{complaints}"));
    }
}
