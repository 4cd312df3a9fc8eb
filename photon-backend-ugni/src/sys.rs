//! The declarations of uGNI that the backend uses, for API version 0x5c on a 64-bit machine.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt;

use photon_core::{Result, error};

use crate::{LIBRARY, UNPROVEN};

pub type Cdm = *mut c_void;
pub type Nic = *mut c_void;
pub type Cq = *mut c_void;
pub type Ep = *mut c_void;
pub type Entry = u64;
pub type Mem = [u64; 2];

/// A return code.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub struct Code(pub c_int);

/// The names of the codes, by value.
pub const CODE_NAMES: [&str; 14] = [
    "SUCCESS",
    "NOT_DONE",
    "INVALID_PARAM",
    "ERROR_RESOURCE",
    "TIMEOUT",
    "PERMISSION_ERROR",
    "DESCRIPTOR_ERROR",
    "ALIGNMENT_ERROR",
    "INVALID_STATE",
    "NO_MATCH",
    "SIZE_ERROR",
    "TRANSACTION_ERROR",
    "ILLEGAL_OP",
    "ERROR_NOMEM",
];

impl Code {
    pub const SUCCESS: Self = Self(0);
    pub const NOT_DONE: Self = Self(1);
    pub const ERROR_RESOURCE: Self = Self(3);
    pub const TRANSACTION_ERROR: Self = Self(11);
    pub const ERROR_NOMEM: Self = Self(13);

    /// Turns any code but success into an error that reads "cannot `action`".
    pub fn or_cannot(self, action: impl fmt::Display) -> Result<()> {
        match self {
            Self::SUCCESS => Ok(()),
            Self::ERROR_RESOURCE | Self::ERROR_NOMEM => {
                Err(error!(Exhausted, "cannot {action}: the NIC is out of resources ({self})"))
            }
            _ => Err(error!(Transport, "cannot {action}: uGNI returns {self}")),
        }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match usize::try_from(self.0).ok().and_then(|index| CODE_NAMES.get(index)) {
            Some(name) => write!(f, "GNI_RC_{name}"),
            None => write!(f, "the unknown code {}", self.0),
        }
    }
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        /// Each constant's name without `GNI_`, and its value.
        #[cfg(test)]
        pub const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),*];
    };
}

constants! {
    POST_RDMA_PUT: u32 = 1;
    POST_RDMA_GET: u32 = 2;
    POST_FMA_PUT: u32 = 3;
    POST_FMA_GET: u32 = 5;
    POST_AMO: u32 = 6;
    CQMODE_GLOBAL_EVENT: u16 = 2;
    CQMODE_REMOTE_EVENT: u16 = 4;
    DLVMODE_PERFORMANCE: u16 = 0;
    CQ_NOBLOCK: u32 = 0;
    MEM_READWRITE: u32 = 0;
    MEM_READ_ONLY: u32 = 1;
    CDM_MODE_FORK_FULLCOPY: u32 = 2;
    CDM_MODE_ERR_NO_KILL: u32 = 8;
    CDM_MODE_FMA_SHARED: u32 = 0x2_0000;
    FMA_ATOMIC_FADD: u32 = 8;
    FMA_ATOMIC_CSWAP: u32 = 0xd;
}

macro_rules! descriptor {
    ($($name:ident: $type:ty,)*) => {
        /// `gni_post_descriptor_t`, with its pointers as integers.
        #[derive(Clone, Copy, Default)]
        #[repr(C)]
        pub struct Descriptor {
            $(pub $name: $type,)*
            /// Room for the fields of a newer library.
            pub spare: [u64; 9],
        }

        /// Each field's name, offset and size.
        #[cfg(test)]
        pub const FIELDS: &[(&str, usize, usize)] =
            &[$((stringify!($name), std::mem::offset_of!(Descriptor, $name), size_of::<$type>())),*];
    };
}

descriptor! {
    next_descr: usize,
    prev_descr: usize,
    post_id: u64,
    status: u64,
    cq_mode_complete: u16,
    r#type: u32,
    cq_mode: u16,
    dlvr_mode: u16,
    local_addr: u64,
    local_mem_hndl: Mem,
    remote_addr: u64,
    remote_mem_hndl: Mem,
    length: u64,
    rdma_mode: u16,
    src_cq_hndl: usize,
    sync_flag_value: u64,
    sync_flag_addr: u64,
    amo_cmd: u32,
    first_operand: u64,
    second_operand: u64,
    cqwrite_value: u64,
    ce_cmd: u32,
    ce_mode: u32,
    ce_red_id: u64,
}

macro_rules! functions {
    ($($field:ident = $symbol:ident($($argument:ty),*) -> $result:ty;)*) => {
        /// The loaded library.
        pub struct Library {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        /// Each function's name, arguments and result.
        #[cfg(test)]
        pub const FUNCTIONS: &[(&str, &[&str], &str)] =
            &[$((stringify!($symbol), &[$(stringify!($argument)),*], stringify!($result))),*];

        fn bind(library: &libloading::Library) -> Result<Library, libloading::Error> {
            // SAFETY: each symbol has the declared signature, which the layout check confirms.
            unsafe { Ok(Library { $($field: *library.get(stringify!($symbol).as_bytes())?,)* }) }
        }
    };
}

functions! {
    get_version = GNI_GetVersion(*mut u32) -> Code;
    get_device_type = GNI_GetDeviceType(*mut c_int) -> Code;
    get_ptag = GNI_GetPtag(u32, u32, *mut u8) -> Code;
    get_nic_address = GNI_CdmGetNicAddress(u32, *mut u32, *mut u32) -> Code;
    cdm_create = GNI_CdmCreate(u32, u8, u32, u32, *mut Cdm) -> Code;
    cdm_attach = GNI_CdmAttach(Cdm, u32, *mut u32, *mut Nic) -> Code;
    cdm_destroy = GNI_CdmDestroy(Cdm) -> Code;
    cq_create = GNI_CqCreate(Nic, u32, u32, u32, *mut c_void, *mut c_void, *mut Cq) -> Code;
    cq_destroy = GNI_CqDestroy(Cq) -> Code;
    cq_get_event = GNI_CqGetEvent(Cq, *mut Entry) -> Code;
    get_completed = GNI_GetCompleted(Cq, Entry, *mut *mut Descriptor) -> Code;
    cq_error_str = GNI_CqErrorStr(Entry, *mut c_char, u32) -> Code;
    cq_error_recoverable = GNI_CqErrorRecoverable(Entry, *mut u32) -> Code;
    ep_create = GNI_EpCreate(Nic, Cq, *mut Ep) -> Code;
    ep_bind = GNI_EpBind(Ep, u32, u32) -> Code;
    ep_set_event_data = GNI_EpSetEventData(Ep, u32, u32) -> Code;
    ep_unbind = GNI_EpUnbind(Ep) -> Code;
    ep_destroy = GNI_EpDestroy(Ep) -> Code;
    mem_register = GNI_MemRegister(Nic, u64, u64, Cq, u32, u32, *mut Mem) -> Code;
    mem_deregister = GNI_MemDeregister(Nic, *mut Mem) -> Code;
    post_fma = GNI_PostFma(Ep, *mut Descriptor) -> Code;
    post_rdma = GNI_PostRdma(Ep, *mut Descriptor) -> Code;
    remote_event_data = gni_cq_get_rem_inst_id(Entry) -> u64;
}

impl Library {
    /// Loads the library for the life of the process, as its fork handlers cannot be removed.
    pub fn load(name: &str) -> Result<Self> {
        // SAFETY: the user vouches for the library, and so for its initializers.
        let loaded = unsafe { libloading::Library::new(name) };
        loaded.and_then(|library| bind(&std::mem::ManuallyDrop::new(library))).map_err(|cause| {
            error!(
                Unavailable,
                "cannot load uGNI: {cause}. On a Cray XE, XK or XC, run `module load ugni` or set \
                 {} to the library's path; note that {UNPROVEN}",
                LIBRARY.name
            )
        })
    }

    pub fn version(&self) -> String {
        let mut version = 0;
        // SAFETY: the pointer is valid.
        match unsafe { (self.get_version)(&mut version) } {
            Code::SUCCESS => format!("{version:#010x}"),
            code => format!("unknown ({code})"),
        }
    }

    pub fn nic_name(&self) -> Result<&'static str> {
        let mut kind = 0;
        // SAFETY: the pointer is valid.
        match unsafe { (self.get_device_type)(&mut kind) } {
            Code::SUCCESS => Ok(["gemini", "aries", "pisces"].get(kind as usize).unwrap_or(&"gni")),
            code => Err(error!(
                Unavailable,
                "uGNI finds no NIC ({code}): run on a compute node; note that {UNPROVEN}"
            )),
        }
    }

    /// What went wrong in the transfer of `entry`, and whether it may be posted again.
    pub fn diagnose(&self, entry: Entry) -> (String, bool) {
        let (mut text, mut recoverable) = (vec![0u8; 1024], 0);
        // SAFETY: the pointers are valid, and the last byte of the buffer is not offered.
        let known = unsafe {
            let _ = (self.cq_error_str)(entry, text.as_mut_ptr().cast(), text.len() as u32 - 1);
            (self.cq_error_recoverable)(entry, &mut recoverable) == Code::SUCCESS
        };
        let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
        (format!("{} {text}", Code::TRANSACTION_ERROR), known && recoverable != 0)
    }
}
