//! What Photon's own command and tests need. It changes without notice.

pub mod c;

use std::sync::Arc;
use std::time::Duration;

use photon_core::backend::Backend;
use photon_sys::backend::Context;
use photon_sys::settings::Settings;

pub use crate::backends::{NETWORKS, Network};
pub use crate::config::all_settings;
pub use crate::handshake::INIT_PREFIX;
use crate::{Bootstrap, Config, Photon, Result};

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
    join: impl FnOnce(Duration) -> Result<Box<dyn photon_bootstrap::Bootstrap>> + 'a,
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
