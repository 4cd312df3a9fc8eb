//! Carrying on after a death.

use std::ffi::c_int;

use api::{Group, Result, SharedEndpoint};

use crate::abi::{Out, required};
use crate::errors::guard;
use crate::groups::Handle;
use crate::library::library;

fn find(endpoint: c_int, group: Handle) -> Result<(&'static SharedEndpoint, Group)> {
    let library = library()?;
    Ok((&library.checked_endpoint(endpoint)?.shared, library.groups.get(group)?))
}

/// Stores whichever of the two the caller wants.
fn give_ranks(ranks: &[usize], list: Out<c_int>, count: Out<c_int>) -> Result<()> {
    count.set(ranks.len() as c_int);
    let wanted = ranks.iter().filter(|_| list.is_given());
    list.set_all(&wanted.map(|&rank| rank as c_int).collect::<Vec<_>>(), "ranks")
}

#[unsafe(no_mangle)]
extern "C" fn photon_agree(
    endpoint: c_int,
    group: Handle,
    value: Option<&mut u64>,
    lost: Out<c_int>,
    count: Out<c_int>,
) -> c_int {
    guard(|| {
        let ((endpoint, group), value) = (find(endpoint, group)?, required(value, "value")?);
        let agreement = endpoint.agree(&group, *value)?;
        *value = agreement.value;
        give_ranks(&agreement.lost, lost, count)
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_shrink(endpoint: c_int, group: Handle, survivors: Out<Handle>) -> c_int {
    guard(|| {
        let (endpoint, group) = find(endpoint, group)?;
        survivors.require("survivors")?;
        survivors.set(library()?.groups.insert(endpoint.shrink(&group)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_revoke(endpoint: c_int, group: Handle) -> c_int {
    guard(|| find(endpoint, group).and_then(|(endpoint, group)| endpoint.revoke(&group)))
}

#[unsafe(no_mangle)]
extern "C" fn photon_group_members(group: Handle, ranks: Out<c_int>, count: Out<c_int>) -> c_int {
    guard(|| {
        let (endpoint, group) = find(0, group)?;
        give_ranks(&endpoint.members(&group)?, ranks, count)
    })
}
