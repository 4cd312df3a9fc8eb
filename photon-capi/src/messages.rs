//! Sending messages, and choosing where they land.

use std::ffi::c_int;

use api::internal::c::{self, error};
use api::{Pattern, Result};

use crate::abi::{Array, Descriptor, Out, rank, rank_or_any, required};
use crate::errors::guard;
use crate::library::{self, library};
use crate::memory::Held;

/// More bytes than a process can have.
const BEYOND_MEMORY: u64 = 1 << 48;

#[unsafe(no_mangle)]
extern "C" fn photon_send_message(
    endpoint: c_int,
    proc: c_int,
    data: Array<u8>,
    size: u64,
    id: u64,
) -> c_int {
    guard(|| library::endpoint(endpoint)?.shared.send(rank(proc), data.get(size, "data")?, id))
}

#[unsafe(no_mangle)]
extern "C" fn photon_send_tagged(
    endpoint: c_int,
    proc: c_int,
    data: Array<u8>,
    size: u64,
    id: u64,
    tag: u64,
) -> c_int {
    guard(|| {
        library::endpoint(endpoint)?.shared.send_tagged(
            rank(proc),
            data.get(size, "data")?,
            id,
            tag,
            None,
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_send_from(
    endpoint: c_int,
    proc: c_int,
    size: u64,
    lbuf: Option<&Descriptor>,
    id: u64,
    tag: u64,
    local: u64,
) -> c_int {
    guard(|| {
        let endpoint = &library::endpoint(endpoint)?.shared;
        let held =
            (size > 0).then(|| Held::new(library()?, required(lbuf, "lbuf")?, size)).transpose()?;
        endpoint.send_tagged(
            rank(proc),
            held.as_ref().map_or("".into(), |held| held.local().0),
            id,
            tag,
            local,
        )
    })
}

fn receive(endpoint: c_int, pattern: Pattern, (data, size): (Out<u8>, u64), id: u64) -> Result<()> {
    let endpoint = &library::endpoint(endpoint)?.shared;
    if size >= BEYOND_MEMORY {
        return Err(error!(InvalidArgument, "`data` cannot have a length of {size}"));
    } else if size > 0 {
        data.require("data")?;
    }
    // A device writes straight to registered memory.
    let held = Held::find(
        library()?,
        &Descriptor { address: data.as_ptr().addr(), ..Descriptor::default() },
        size,
    );
    // SAFETY: the caller keeps the bytes until the receive has ended or is cancelled.
    unsafe {
        let plain = || c::local(data.as_ptr(), size as usize, None);
        c::receive(endpoint, pattern, held.as_ref().map_or_else(plain, Held::local).1, id)
    }
}

#[unsafe(no_mangle)]
extern "C" fn photon_receive_message(
    endpoint: c_int,
    proc: c_int,
    tag: Option<&u64>,
    data: Out<u8>,
    size: u64,
    id: u64,
) -> c_int {
    let pattern = rank_or_any(proc).into_iter().fold(Pattern::ANY, Pattern::peer);
    guard(|| {
        receive(endpoint, tag.copied().into_iter().fold(pattern, Pattern::tag), (data, size), id)
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_cancel_receive(endpoint: c_int, id: u64, cancelled: Out<c_int>) -> c_int {
    guard(|| {
        cancelled.set(0);
        let endpoint = &library::endpoint(endpoint)?.shared;
        cancelled.require("cancelled").map(|()| cancelled.set(endpoint.cancel_receive(id).into()))
    })
}
