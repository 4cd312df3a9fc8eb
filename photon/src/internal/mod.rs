//! What Photon's own command and tests need. It changes without notice.

pub mod c;

use std::sync::Arc;
use std::time::Duration;

pub use photon_backend_rails::open as open_rails;
pub use photon_backend_shm::inquiry::Question;
use photon_core::backend::Backend;
use photon_sys::backend::Context;
use photon_sys::cards::Ranked;
use photon_sys::settings::Settings;

pub use crate::backends::{NETWORKS, Network};
pub use crate::bootstrap::join;
pub use crate::config::all_settings;
pub use crate::handshake::{Hello, INIT_PREFIX, Report, decode, encode};
pub use crate::proxy::{Lender, Proxy};
pub use crate::status::{BlockedCall, Open, Status};
use crate::{Bootstrap, Config, Error, Photon, Result};

/// Starts a rank whose traffic all goes through the backend that `open` gives.
pub fn init_over(
    config: &Config,
    bootstrap: Bootstrap<'_>,
    open: impl FnOnce(&Context) -> Result<Box<dyn Backend>>,
) -> Result<Photon> {
    let job = crate::init::start(config, bootstrap, Some(Box::new(open)))?;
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

/// Logs the failure of a step that a caller takes around init, as init logs its own.
pub fn failed_init(error: Error) -> Error {
    crate::log::failed_init(&config_from_env().settings, error)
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

/// The cards that a job with this value of `PHOTON_BACKEND` has here, the best first.
pub fn ranking(backend: &str, settings: &Settings) -> Vec<Ranked> {
    crate::cards::survey(backend, settings).ranking()
}
