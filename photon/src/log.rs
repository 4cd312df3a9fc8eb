//! `PHOTON_LOG`: a logger for programs that have none.

use std::sync::OnceLock;

use photon_core::{Error, Result};
use photon_sys::settings::Settings;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Registry, fmt, reload};

use crate::config::LOG;

/// The handle of the logger; `None` inside if the program's own subscriber came first.
static LOGGER: OnceLock<Option<reload::Handle<LevelFilter, Registry>>> = OnceLock::new();

/// Starts the log that `settings` ask for, if they do: the process has one log for all its jobs.
/// Somebody who misspells the level still wants to be told so.
pub fn follow(settings: &Settings) {
    if settings.given().any(|(name, _)| name == LOG.name) {
        start(read_level(settings).unwrap_or(LevelFilter::ERROR));
    }
}

/// Logs why init has failed, since many callers never ask.
pub fn failed_init(settings: &Settings, error: Error) -> Error {
    follow(settings);
    tracing::error!("init failed: {error}");
    error
}

/// Logs to standard error from `level` on. Nothing is installed for as long as it is off.
fn start(level: LevelFilter) {
    if level == LevelFilter::OFF && LOGGER.get().is_none() {
        return;
    }
    let logger = LOGGER.get_or_init(|| {
        let (filter, handle) = reload::Layer::new(level);
        let logger =
            Registry::default().with(filter).with(fmt::layer().with_writer(std::io::stderr));
        tracing::subscriber::set_global_default(logger).ok().map(|()| handle)
    });
    logger.iter().for_each(|handle| _ = handle.reload(level));
}

pub fn level() -> LevelFilter {
    LOGGER.get().and_then(|logger| logger.as_ref()?.clone_current()).unwrap_or(LevelFilter::OFF)
}

pub fn set_level(text: &str) -> Result<()> {
    let mut settings = Settings::default();
    settings.set(LOG.name, text);
    read_level(&settings).map(start)
}

fn read_level(settings: &Settings) -> Result<LevelFilter> {
    Ok(settings.choice(&LOG)?.and_then(|level| level.parse().ok()).unwrap_or(LevelFilter::OFF))
}
