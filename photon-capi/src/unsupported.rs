//! The datagram and forwarder calls. They link, and refuse.

use std::ffi::{c_int, c_void};

use api::internal::c::error;

use crate::abi::Out;
use crate::errors::guard;
use crate::library::library;

type Pointer = *const c_void;

const DATAGRAMS: &str = "Photon has no datagrams. Use photon_send_message of photon_ext.h";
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

refused! { DATAGRAMS:
    photon_send(Pointer, Pointer, u64, c_int, Pointer);
    photon_recv(u64, Pointer, u64, c_int);
    photon_register_addr(Pointer, c_int);
    photon_unregister_addr(Pointer, c_int);
    photon_get_dev_addr(c_int, Pointer);
}

refused! { FORWARDER:
    photon_io_init(Pointer, c_int, Pointer, c_int);
    photon_io_finalize();
}

#[unsafe(no_mangle)]
extern "C" fn photon_probe(_address: Pointer, flag: Out<c_int>, _status: Pointer) -> c_int {
    flag.set(0);
    refuse("photon_probe", DATAGRAMS)
}

#[unsafe(no_mangle)]
extern "C" fn photon_io_print_info(_io: Pointer) {
    refuse("photon_io_print_info", FORWARDER);
}
