//! The forwarder's calls. They link, and refuse.

use std::ffi::{c_int, c_void};

use api::internal::c::error;

use crate::errors::guard;
use crate::library::library;

type Pointer = *const c_void;

const FORWARDER: &str = "Photon has no I/O forwarder";

fn refuse(call: &str, why: &str) -> c_int {
    guard(|| library().and(Err(error!(Unavailable, "{call} is not supported: {why}"))))
}

macro_rules! refused {
    ($why:ident: $($name:ident($($argument:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($(_: $argument),*) -> c_int {
            refuse(stringify!($name), $why)
        }
    )*};
}

refused! { FORWARDER:
    photon_io_init(Pointer, c_int, Pointer, c_int);
    photon_io_finalize();
}

#[unsafe(no_mangle)]
extern "C" fn photon_io_print_info(_io: Pointer) {
    refuse("photon_io_print_info", FORWARDER);
}
