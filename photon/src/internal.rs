//! What Photon's own command, C library and tests need. It changes without notice.

use std::sync::Arc;

use photon_core::backend::Backend;
pub use photon_core::collective::{Collective, Data, NumberType};
use photon_core::settings::Settings;

pub use crate::backends::{NETWORKS, Network};
pub use crate::config::all_settings;
use crate::{AtomicOp, Destination, Notify, RemoteAddress, Source, calls};
use crate::{Bootstrap, Config, Group, Photon, Result, SharedEndpoint};

/// Starts a rank whose traffic all goes through `backend`.
pub fn init_over(
    config: &Config,
    bootstrap: Bootstrap<'_>,
    backend: Box<dyn Backend>,
) -> Result<Photon> {
    let job = crate::init::start(config, bootstrap.0(config.patience())?, Some(backend))?;
    Ok(Photon(Arc::new(job)))
}

/// A bootstrap that `join` makes, given the timeout.
pub fn bootstrap_from<'a>(
    join: impl FnOnce(std::time::Duration) -> Result<Box<dyn photon_core::bootstrap::Bootstrap>> + 'a,
) -> Bootstrap<'a> {
    Bootstrap(Box::new(join))
}

/// The environment's settings, right or wrong.
pub fn config_from_env() -> Config {
    Config::from_env_unchecked()
}

/// Fails as init would for a wrong value.
pub fn check_config(config: &Config) -> Result<()> {
    config.resolve().map(drop)
}

/// The values and hints of a configuration.
pub fn settings(config: &mut Config) -> &mut Settings {
    &mut config.settings
}

/// The `PHOTON_*` names that were given a value and are no setting.
pub fn unknown_settings(config: &Config) -> Vec<&str> {
    config.unknown().collect()
}

/// The backend that `auto` would take between hosts like this one.
pub fn auto_network(settings: &Settings) -> &'static Network {
    crate::backends::best(crate::backends::usable(settings))
}

/// Prints the counters if `PHOTON_COUNTERS` asks for it, for a program that never finalizes.
pub fn print_counters(photon: &Photon) {
    photon.0.print_counters();
}

/// Reads an init message as each of its types, for a fuzzer.
pub fn decode_init_message(bytes: &[u8]) -> [Result<()>; 3] {
    use crate::handshake::{Hello, Offer, decode};
    [
        decode::<Hello>(0, bytes).map(drop),
        decode::<Offer>(0, bytes).map(drop),
        decode::<Vec<Vec<u8>>>(0, bytes).map(drop),
    ]
}

/// An atomic whose old value is also stored in the first 8 bytes of `result`.
#[inline(always)]
pub fn atomic_into(
    endpoint: &SharedEndpoint,
    peer: usize,
    word: RemoteAddress,
    op: AtomicOp,
    result: Destination<'_>,
    notify: Notify<'_>,
) -> Result<()> {
    endpoint.0.atomic(peer, word, op, Some(result.0), notify)
}

/// A vectored put whose parts may be in different regions on both sides.
pub fn put_scattered(
    endpoint: &SharedEndpoint,
    peer: usize,
    parts: &[(Source<'_>, RemoteAddress)],
    notify: Notify<'_>,
) -> Result<()> {
    let parts: Vec<_> = parts.iter().map(|(from, to)| (from.0, *to)).collect();
    endpoint.0.post(|engine| calls::put_parts(engine, peer, &parts, None, notify))
}

/// A vectored get whose parts may be in different regions on both sides.
pub fn get_scattered(
    endpoint: &SharedEndpoint,
    peer: usize,
    parts: &[(Destination<'_>, RemoteAddress)],
    notify: Notify<'_>,
) -> Result<()> {
    let parts: Vec<_> = parts.iter().map(|(to, from)| (to.0, *from)).collect();
    endpoint.0.post(|engine| calls::get_parts(engine, peer, &parts, notify))
}

/// Runs a collective on the bytes `own`, and returns this member's result.
pub fn collective(
    endpoint: &SharedEndpoint,
    group: &Group,
    collective: Collective,
    own: &[u8],
) -> Result<Data> {
    endpoint.0.collective(group, collective, own)
}

/// Posts a collective on a copy of the bytes `own`. It ends in an event with `id`.
pub fn post_collective(
    endpoint: &SharedEndpoint,
    group: &Group,
    collective: Collective,
    own: &[u8],
    id: u64,
) -> Result<()> {
    endpoint.0.post_collective(group, collective, own, id)
}
