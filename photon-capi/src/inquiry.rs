//! The job's size, its exchange, its peers, counters and attributes.

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::LazyLock;

use api::internal::c::error;
use api::{Attribute, Counters, PeerState, Photon};
use photon_bootstrap::MAX_BLOCK;

use crate::abi::{Array, Out, Text, rank, rank_or_any, required};
use crate::context::running;
use crate::errors::guard;
use crate::library::{self, Library, library};

fn number(of: fn(&Photon) -> usize) -> c_int {
    running().map_or(-1, |library| of(&library.photon) as c_int)
}

/// The job's, with the limit on ids that holds in C.
fn attributes(library: &Library) -> Vec<Attribute> {
    let mut attributes = library.photon.attributes();
    for attribute in attributes.iter_mut().filter(|attribute| attribute.name == "max_id") {
        attribute.value = library.longest_id.to_string();
    }
    attributes
}

fn c_string(text: &str) -> CString {
    CString::new(text).unwrap_or_default()
}

#[unsafe(no_mangle)]
extern "C" fn photon_rank() -> c_int {
    number(Photon::rank)
}

#[unsafe(no_mangle)]
extern "C" fn photon_size() -> c_int {
    number(Photon::size)
}

#[unsafe(no_mangle)]
extern "C" fn photon_endpoints() -> c_int {
    number(Photon::endpoints)
}

#[unsafe(no_mangle)]
extern "C" fn photon_exchange(mine: Array<u8>, all: Out<u8>, size: u64) -> c_int {
    guard(|| {
        let photon = &library()?.photon;
        if size > MAX_BLOCK as u64 {
            return Err(error!(
                InvalidArgument,
                "a rank gives at most {MAX_BLOCK} bytes, not {size}"
            ));
        } else if size > 0 {
            all.require("all")?;
        }
        let blocks = photon.allgather_bytes(mine.get(size, "mine")?)?;
        if let Some(peer) = blocks.iter().position(|block| block.len() as u64 != size) {
            let len = blocks[peer].len();
            let error = error!(InvalidArgument, "rank {peer} exchanges {len} bytes, not {size}");
            return Err(error.with_peer(peer));
        }
        all.set_all(&blocks.concat(), "all")
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_get_dev_name(name: Out<*const c_char>) -> c_int {
    guard(|| name.set_all(&[library()?.device.as_ptr()], "dev_name"))
}

#[unsafe(no_mangle)]
extern "C" fn photon_get_peer_state(endpoint: c_int, proc: c_int, state: Out<c_int>) -> c_int {
    guard(|| {
        let value = match library::endpoint(endpoint)?.shared.peer_state(rank(proc))? {
            PeerState::Untouched => 0,
            PeerState::Active => 1,
            PeerState::Left => 2,
            _ => 3,
        };
        state.set_all(&[value], "state")
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_get_counter(
    endpoint: c_int,
    proc: c_int,
    name: Text,
    value: Out<u64>,
) -> c_int {
    guard(|| {
        let (endpoint, peer) = (&library::endpoint(endpoint)?.shared, rank_or_any(proc));
        let name = required(name.get(), "name")?;
        peer.map(|peer| endpoint.peer_state(peer)).transpose()?;
        let counters = endpoint.counters(peer);
        let (_, count) = counters.iter().find(|&(other, _)| other == name).ok_or_else(|| {
            let names = counters.iter().map(|(name, _)| name).collect::<Vec<_>>().join(", ");
            error!(InvalidArgument, "there is no counter {name}; there are {names}")
        })?;
        value.set_all(&[count], "value")
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_counter_name(index: c_int) -> *const c_char {
    static NAMES: LazyLock<Vec<CString>> =
        LazyLock::new(|| Counters::default().iter().map(|(name, _)| c_string(name)).collect());
    NAMES.get(index as usize).map_or(std::ptr::null(), |name| name.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn photon_get_attribute(name: Text, value: Out<u8>, size: u64) -> c_int {
    guard(|| {
        let (attributes, name) = (attributes(library()?), required(name.get(), "name")?);
        let found =
            attributes.iter().find(|attribute| attribute.name == name).ok_or_else(|| {
                let names = attributes.iter().map(|a| &*a.name).collect::<Vec<_>>().join(", ");
                error!(Setting, "there is no attribute {name}; there are {names}")
            })?;
        let text = c_string(&found.value).into_bytes_with_nul();
        if text.len() as u64 > size {
            return Err(error!(InvalidArgument, "{name} needs {} bytes, not {size}", text.len()));
        }
        value.set_all(&text, "value")
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_set_attribute(name: Text, value: Text) -> c_int {
    guard(|| {
        let photon = &library()?.photon;
        photon.set_attribute(&required(name.get(), "name")?, &required(value.get(), "value")?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_list_attributes(
    visit: Option<extern "C" fn(*mut c_void, *const c_char, *const c_char, c_int)>,
    context: *mut c_void,
) -> c_int {
    guard(|| {
        let (attributes, visit) = (attributes(library()?), required(visit, "visit")?);
        for attribute in attributes {
            let (name, value) = (c_string(&attribute.name), c_string(&attribute.value));
            visit(context, name.as_ptr(), value.as_ptr(), attribute.settable.into());
        }
        Ok(())
    })
}
