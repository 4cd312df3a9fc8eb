//! The settings of a job.

use std::time::Duration;

use photon_backend_rails::RAILS;
use photon_core::engine::Limits;
use photon_core::wire::MAX_ID;
use photon_core::{Result, error};
use photon_sys::backend::TIMEOUT;
use photon_sys::settings::{Kind, Setting, Settings, wrong};

use crate::backends::NETWORKS;
use crate::proxy::{self, Proxy};

pub const BACKEND: Setting = Setting {
    name: "PHOTON_BACKEND",
    default: "auto",
    kind: Kind::Choice(&["auto", "shm", "fabric", "verbs", "dapl", "ugni"]),
    help: "what carries the traffic; auto is shared memory on the host and the best network beyond",
};
const TIME_LIMIT: Setting = Setting {
    name: "PHOTON_TIME_LIMIT",
    default: "",
    kind: Kind::Time,
    help: "how long a blocking call may wait before it fails; by default for ever",
};
pub const TRACE: Setting = Setting {
    name: "PHOTON_TRACE",
    default: "",
    kind: Kind::Text,
    help: "a folder in which each rank writes a timeline for Perfetto",
};
pub const GATHER_ADDRESSES: Setting = Setting {
    name: "PHOTON_GATHER_ADDRESSES",
    default: "",
    kind: Kind::Switch,
    help: "get every rank's address at init, and none at first contact; by default, except under PMIx",
};
const ENDPOINTS: Setting = Setting {
    name: "PHOTON_ENDPOINTS",
    default: "1",
    kind: Kind::Number(1, 256),
    help: "the number of endpoints of each rank",
};
const QUEUE_DEPTH: Setting = Setting {
    name: "PHOTON_QUEUE_DEPTH",
    default: "1024",
    kind: Kind::Number(1, 1 << 20),
    help: "how many operations to one peer may be open or await a local probe",
};
const LEDGER_SIZE: Setting = Setting {
    name: "PHOTON_LEDGER_SIZE",
    default: "32K",
    kind: Kind::Number(8 << 10, 16 << 20),
    help: "the bytes of each ledger, a power of two; an 8-byte put takes 32",
};
const ID_SIZE: Setting = Setting {
    name: "PHOTON_MAX_ID",
    default: "64",
    kind: Kind::Number(8, MAX_ID as u64),
    help: "the longest byte-string id",
};
const MESSAGE_SIZE: Setting = Setting {
    name: "PHOTON_MAX_MESSAGE",
    default: "64M",
    kind: Kind::Number(0, 1 << 40),
    help: "the longest message",
};
pub const LOG: Setting = Setting {
    name: "PHOTON_LOG",
    default: "off",
    kind: Kind::Choice(&["off", "error", "warn", "info", "debug", "trace"]),
    help: "what is logged to standard error, unless the program has a tracing subscriber",
};
const COUNTERS: Setting = Setting {
    name: "PHOTON_COUNTERS",
    default: "no",
    kind: Kind::Switch,
    help: "print each endpoint's counters to standard error at the end",
};

/// Every setting, the backends' included.
pub fn all_settings() -> impl Iterator<Item = &'static Setting> {
    const OWN: &[Setting] = &[
        BACKEND,
        TIMEOUT,
        TIME_LIMIT,
        ENDPOINTS,
        RAILS,
        QUEUE_DEPTH,
        LEDGER_SIZE,
        ID_SIZE,
        MESSAGE_SIZE,
        LOG,
        COUNTERS,
        TRACE,
        GATHER_ADDRESSES,
        proxy::PROXY,
        proxy::FOLDER,
    ];
    OWN.iter().chain(NETWORKS.iter().flat_map(|network| network.settings))
}

/// The settings of a job, for [`Photon::init`](crate::Photon::init).
///
/// Each has a `PHOTON_*` variable, and a method here replaces that variable's value. There is one
/// exception: a backend that the environment names always wins, so that any program can be moved to
/// another fabric. Values are checked by init.
///
/// ```
/// use std::time::Duration;
///
/// let config = photon::Config::from_env()?.endpoints(2).timeout(Duration::from_secs(5));
/// assert_eq!(photon::Photon::init(config)?.endpoints(), 2);
/// # Ok::<(), photon::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub(crate) settings: Settings,
}

impl Config {
    /// The defaults. Of the environment, only a backend in `PHOTON_BACKEND` will count.
    pub fn new() -> Self {
        Self::default()
    }

    /// The defaults and the `PHOTON_*` variables. A wrong value is an error that names the choices.
    pub fn from_env() -> Result<Self> {
        let config = Self::from_env_unchecked();
        config.resolve().map_err(|error| crate::log::failed_init(&config.settings, error))?;
        Ok(config)
    }

    pub(crate) fn from_env_unchecked() -> Self {
        let mut settings = Settings::default();
        for (name, value) in std::env::vars_os() {
            if let Some(name) = name.to_str().filter(|name| name.starts_with("PHOTON_")) {
                settings.set(name, &value.to_string_lossy());
            }
        }
        Self { settings }
    }

    /// Sets any variable, such as `PHOTON_FABRIC_PROVIDER`, to a value as one would type it.
    #[must_use]
    pub fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.settings.set(name, &value.to_string());
        self
    }

    /// `PHOTON_BACKEND`: `auto`, `shm`, `fabric`, `verbs`, `dapl` or `ugni`.
    #[must_use]
    pub fn backend(self, name: &str) -> Self {
        self.set(BACKEND.name, name)
    }

    /// `PHOTON_TIMEOUT`: how long init and finalize wait, and a peer on a network may be silent; the
    /// same on every rank.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        self.set(TIMEOUT.name, format_args!("{}ms", timeout.as_millis()))
    }

    /// `PHOTON_TIME_LIMIT`: each endpoint's [time limit](crate::Endpoint::set_time_limit) for blocking calls.
    #[must_use]
    pub fn time_limit(self, limit: Duration) -> Self {
        self.set(TIME_LIMIT.name, format_args!("{}ms", limit.as_millis()))
    }

    /// `PHOTON_ENDPOINTS`: the number of endpoints, the same on every rank.
    #[must_use]
    pub fn endpoints(self, count: usize) -> Self {
        self.set(ENDPOINTS.name, count)
    }

    /// `PHOTON_QUEUE_DEPTH`: how many operations to one peer may be open or await a local probe.
    #[must_use]
    pub fn queue_depth(self, operations: usize) -> Self {
        self.set(QUEUE_DEPTH.name, operations)
    }

    /// `PHOTON_LEDGER_SIZE`: the bytes of each ledger, a power of two, the same on every rank.
    #[must_use]
    pub fn ledger_size(self, bytes: usize) -> Self {
        self.set(LEDGER_SIZE.name, bytes)
    }

    /// `PHOTON_MAX_ID`: the longest byte-string id, the same on every rank.
    #[must_use]
    pub fn max_id(self, bytes: usize) -> Self {
        self.set(ID_SIZE.name, bytes)
    }

    /// `PHOTON_MAX_MESSAGE`: the longest message, the same on every rank.
    #[must_use]
    pub fn max_message(self, bytes: usize) -> Self {
        self.set(MESSAGE_SIZE.name, bytes)
    }

    /// Lets a backend that the environment names override the program's.
    pub(crate) fn with_backend_from_env(self) -> Self {
        let environment = Self::from_env_unchecked().settings;
        match environment.text(&BACKEND) {
            Some(name) if !name.eq_ignore_ascii_case("auto") => self.backend(name),
            _ => self,
        }
    }

    /// The names that were given a value and are no setting.
    pub(crate) fn unknown(&self) -> impl Iterator<Item = &str> {
        let names = self.settings.given().map(|(name, _)| name);
        names.filter(|&name| all_settings().all(|setting| setting.name != name))
    }

    /// The timeout, or the default if that is wrong: ranks have to meet to hear of the mistake.
    pub(crate) fn patience(&self) -> Duration {
        self.settings.time(&TIMEOUT).ok().flatten().unwrap_or(Duration::from_secs(30))
    }

    pub(crate) fn resolve(&self) -> Result<Resolved> {
        let settings = &self.settings;
        all_settings().try_for_each(|setting| settings.check(setting))?;
        Proxy::of(settings)?;
        let number = |setting| {
            let number = settings.count(setting)?;
            usize::try_from(number).map_err(|_| error!(Setting, "{} is too large", setting.name))
        };
        let ledger_bytes = number(&LEDGER_SIZE)?;
        if !ledger_bytes.is_power_of_two() {
            let text = settings.text(&LEDGER_SIZE).unwrap_or_default();
            return Err(wrong(&LEDGER_SIZE, text, "a power of two from 8K to 16M"));
        }
        Ok(Resolved {
            backend: settings.choice(&BACKEND)?.unwrap_or(BACKEND.default),
            endpoints: number(&ENDPOINTS)?,
            rails: photon_backend_rails::wanted(settings)?,
            ledger_bytes,
            limits: Limits {
                queue_depth: number(&QUEUE_DEPTH)?,
                max_id: number(&ID_SIZE)?,
                max_message: number(&MESSAGE_SIZE)?,
                timeout: self.patience(),
            },

            time_limit: settings.time(&TIME_LIMIT)?,
            print_counters: settings.switch(&COUNTERS)? == Some(true),
        })
    }
}

/// The checked values of Photon's own settings.
#[derive(Clone, Copy)]
pub struct Resolved {
    pub backend: &'static str,
    pub endpoints: usize,
    pub rails: usize,
    pub ledger_bytes: usize,
    pub limits: Limits,

    pub time_limit: Option<Duration>,
    pub print_counters: bool,
}

impl Resolved {
    /// The settings that must be the same on every rank, with their values.
    pub fn agreed(&self) -> [(&'static str, String); 7] {
        [
            (BACKEND.name, self.backend.to_owned()),
            (ENDPOINTS.name, self.endpoints.to_string()),
            (RAILS.name, self.rails.to_string()),
            (LEDGER_SIZE.name, self.ledger_bytes.to_string()),
            (ID_SIZE.name, self.limits.max_id.to_string()),
            (MESSAGE_SIZE.name, self.limits.max_message.to_string()),
            // Heartbeats leave at a rate that the sender's timeout sets.
            (TIMEOUT.name, format!("{:?}", self.limits.timeout)),
        ]
    }
}
