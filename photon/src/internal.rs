//! What Photon's own command, C library and tests need. It changes without notice.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use photon_core::backend::{Backend, Context};
use photon_core::collective::Data;
pub use photon_core::collective::{Collective, NumberType};
use photon_core::engine::Engine;
use photon_core::memory::Memory;
use photon_core::settings::Settings;

pub use crate::backends::{NETWORKS, Network};
pub use crate::config::all_settings;
pub use crate::handshake::INIT_PREFIX;
use crate::{Bootstrap, Config, Endpoint, Filter, Group, Photon, Result, SharedEndpoint};

/// Starts a rank whose traffic all goes through the backend that `open` gives.
pub fn init_over(
    config: &Config,
    bootstrap: Bootstrap<'_>,
    open: impl FnOnce(&Context) -> Result<Box<dyn Backend>>,
) -> Result<Photon> {
    let job = crate::init::start(config, bootstrap.0(config.patience())?, Some(Box::new(open)))?;
    Ok(Photon(Arc::new(job)))
}

/// A bootstrap that `join` makes, given the timeout.
pub fn bootstrap_from<'a>(
    join: impl FnOnce(Duration) -> Result<Box<dyn photon_core::bootstrap::Bootstrap>> + 'a,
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

/// The timeout in force.
pub fn timeout(config: &Config) -> std::time::Duration {
    config.patience()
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

/// Does what cannot be left undone when a process exits without finalizing.
pub fn at_exit(photon: &Photon) {
    photon.0.at_exit();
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

/// An init message as a rank of another host would have sent it, so that a few processes can stand
/// in for a large job. Any message but the first stays as it is.
pub fn from_another_host(message: &[u8]) -> Vec<u8> {
    use crate::handshake::{Hello, decode, encode};
    let hello = decode::<Hello>(0, message).ok().filter(|hello| !hello.agreed.is_empty());
    let moved = hello.and_then(|hello| encode(&Ok(Hello { kernel: !hello.kernel, ..hello })).ok());
    moved.unwrap_or_else(|| message.to_vec())
}

/// The memory of the live region whose key begins with `handle`.
pub fn memory(photon: &Photon, handle: u64) -> Option<Arc<Memory>> {
    photon.0.space.regions.memory(handle)
}

/// [`Endpoint::into_shared`], which also keeps `spare` bytes of each ledger for ids.
pub fn share(endpoint: Endpoint, backlog: usize, spare: usize) -> SharedEndpoint {
    endpoint.0.post(|engine| engine.set_spare_room(spare));
    endpoint.into_shared(backlog)
}

/// Runs the fast path of a post, if the calling thread can enter without a lock.
#[inline(always)]
pub fn try_post<T>(
    endpoint: &SharedEndpoint,
    work: impl FnOnce(&mut Engine) -> Option<T>,
) -> Option<T> {
    endpoint.0.quickly(work)
}

/// Runs a post, or anything else that does not poll.
#[inline(always)]
pub fn post<T>(endpoint: &SharedEndpoint, work: impl FnOnce(&mut Engine) -> T) -> T {
    endpoint.0.post(work)
}

/// As [`try_post`], for a probe that need not yield the CPU if it finds nothing.
#[inline(always)]
pub fn try_probe<T>(
    endpoint: &SharedEndpoint,
    work: impl FnOnce(&mut Engine) -> Option<T>,
) -> Option<T> {
    (!endpoint.0.state.oversubscribed).then_some(())?;
    endpoint.0.quickly(work)
}

/// Whether a probe would find nothing, as far as that can be told without entering the engine.
#[inline(always)]
pub fn is_still(endpoint: &SharedEndpoint, filter: Filter) -> bool {
    endpoint.0.is_still(filter)
}

/// Ends a probe that found nothing, so that [`is_still`] may answer the next.
#[inline(always)]
pub fn raise_lookout(endpoint: &SharedEndpoint, engine: &Engine) {
    endpoint.0.raise_lookout(engine);
}

/// Runs a probe. On an oversubscribed host, finding nothing gives up the CPU.
#[inline(always)]
pub fn probe<T>(
    endpoint: &SharedEndpoint,
    work: impl FnOnce(&mut Engine) -> Result<Option<T>>,
) -> Result<Option<T>> {
    let result = endpoint.0.poll(work);
    if endpoint.0.state.oversubscribed && matches!(result, Ok(None)) {
        std::thread::yield_now();
    }
    result
}

/// Repeats a probe until it gives something or the time is up. It sleeps while nothing happens and
/// `filter` has nothing to take.
#[inline(always)]
pub fn block<T>(
    endpoint: &SharedEndpoint,
    filter: Filter,
    timeout: Option<Duration>,
    attempt: impl FnMut(&mut Engine) -> Result<Option<T>>,
) -> Result<Option<T>> {
    endpoint.0.block(Some(filter), timeout, attempt)
}

/// [`SharedEndpoint::wait_until`] for any word.
pub fn wait_until(
    endpoint: &SharedEndpoint,
    word: &AtomicU64,
    condition: impl FnMut(u64) -> bool,
    timeout: Option<Duration>,
) -> Result<u64> {
    endpoint.0.wait_until(word, condition, timeout)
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
