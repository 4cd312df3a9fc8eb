//! Choosing and opening an adapter, and what all its ports share.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use photon_core::backend::datagram::DatagramSupport;
use photon_core::backend::{
    Access, Atomics, Attribute, Backend, Capabilities, Device, Immediate, Port, Registration,
};
use photon_core::{Error, Result, error, make};
use photon_sys::backend::Context;
use photon_sys::datagrams::lacking;
use photon_sys::settings::{Kind, Setting, Settings, lock_limit_text, size_text, wrong};
use photon_sys::spare_descriptor;
use rustix::process::{Resource, getrlimit};

use crate::dat::{self, Adapter, DATAGRAM_EVENTS, DatagramLink, Failure, Inbox, Memory, abi};
use crate::names;
use crate::port::DaplPort;

const ADAPTER: Setting = Setting {
    name: "PHOTON_DAPL_ADAPTER",
    default: "",
    kind: Kind::Text,
    help: "The entry of dat.conf to use; the first that opens if unset",
};
const EXTENSIONS: Setting = Setting {
    name: "PHOTON_DAPL_EXTENSIONS",
    default: "yes",
    kind: Kind::Switch,
    help: "Whether to use the provider's IB extensions: immediates, atomics and datagrams",
};
const SHARED_RECEIVES: Setting = Setting {
    name: "PHOTON_DAPL_SHARED_RECEIVES",
    default: "",
    kind: Kind::Switch,
    help: "Whether all connections share one receive queue; if unset, only in a large job",
};
const SEND_DEPTH: Setting = Setting {
    name: "PHOTON_DAPL_SEND_DEPTH",
    default: "256",
    kind: Kind::Number(2, 1 << 14),
    help: "Transfers in flight to one peer, rounded down to a power of two",
};

/// The variables that this backend reads.
pub const SETTINGS: &[Setting] = &[ADAPTER, EXTENSIONS, SHARED_RECEIVES, SEND_DEPTH];

/// The error for a call that failed while trying to `what`.
pub(crate) fn failure(what: &str, adapter: &str, failure: Failure) -> Error {
    if !failure.is(abi::INSUFFICIENT_RESOURCES) {
        return error!(Transport, "cannot {what} on {adapter}: {failure}");
    }
    // DAT does not say which resource it lacks.
    let no_descriptor = spare_descriptor().is_err();
    let remedy = match getrlimit(Resource::Memlock).current {
        _ if no_descriptor => "no descriptor is left. Raise the limit with `ulimit -n`".into(),
        Some(limit) => lock_limit_text(limit),
        None => "check the free memory and `ulimit -n`".into(),
    };
    error!(Exhausted, "cannot {what} on {adapter}: {failure}; {remedy}")
}

/// The entries of `dat.conf`, of which there is at least one.
fn entries() -> Result<Vec<(String, bool)>> {
    let entries = dat::adapter_names(dat::load()?);
    if entries.is_empty() {
        return Err(error!(
            Unavailable,
            "dat.conf names no uDAPL 2 adapter. Add one, or name another file in DAT_OVERRIDE"
        ));
    }
    Ok(entries)
}

/// A clearer error than each provider's own.
fn need_a_device() -> Result<()> {
    match std::fs::read_dir("/sys/class/infiniband").ok().and_then(|mut devices| devices.next()) {
        Some(_) => Ok(()),
        None => Err(error!(
            Unavailable,
            "uDAPL needs an RDMA device, and this machine has none. Load its driver"
        )),
    }
}

fn open_entry((name, thread_safe): &(String, bool), job: Option<&Context>) -> Result<Arc<Adapter>> {
    Adapter::open(dat::load()?, (name, *thread_safe), job).map_err(|cause| {
        if cause.is(abi::INSUFFICIENT_RESOURCES) {
            return failure("open the adapter", name, cause);
        }
        error!(
            Unavailable,
            "cannot open {name}: {cause}. Check the device and the library that dat.conf gives \
             for it. With DAPL_DBG_TYPE=3 the provider says more"
        )
    })
}

/// The entries to try, in order: the one that is set, or else the hinted one and then the rest.
fn candidates(
    mut entries: Vec<(String, bool)>,
    settings: &Settings,
) -> Result<Vec<(String, bool)>> {
    let Some(wanted) = settings.text(&ADAPTER) else {
        entries.sort_by_key(|(name, _)| {
            !settings.hint(&ADAPTER).is_some_and(|hint| hint.eq_ignore_ascii_case(name))
        });
        return Ok(entries);
    };
    match entries.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted)) {
        Some(entry) => Ok(vec![entry.clone()]),
        None => {
            let names: Vec<_> = entries.into_iter().map(|(name, _)| name).collect();
            Err(wrong(
                &ADAPTER,
                wanted,
                format_args!("an adapter of dat.conf: {}", names.join(", ")),
            ))
        }
    }
}

/// How a target learns of a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Notice {
    /// It does not: the core looks at its memory.
    None,
    /// Through the write's immediate, which takes a receive of that connection.
    Immediate,
    /// Through a message behind the write, which takes a receive of the shared queue.
    Message,
}

/// How a port's queues are used, and their depths. Its dispatcher has room for all that they hold.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub notice: Notice,
    pub atomics: bool,
    /// Where datagrams go, or why there are none.
    pub datagrams: Result<DatagramLink, &'static str>,
    /// Posts to one peer.
    pub send: u32,
    /// Posts to all peers together.
    pub all_sends: u32,
    /// Receives in the shared queue, or else on each connection.
    pub receive: u32,
    pub events: u32,
}

impl Plan {
    fn new(adapter: &Arc<Adapter>, settings: &Settings, ranks: u32) -> Result<Self> {
        let (limits, extended) = (&adapter.limits, settings.switch(&EXTENSIONS)? == Some(true));
        let has = |name| extended && adapter.has(name);
        let datagrams =
            if extended { DatagramLink::of(adapter) } else { Err("PHOTON_DAPL_EXTENSIONS is off") };
        let reserved = datagrams.map_or(0, |_| DATAGRAM_EVENTS);
        let room = (limits.max_events - reserved as i32).clamp(64, 1 << 16) as u32;
        let requests = limits.max_requests.max(4) as u32;
        let each = (room / 2 / ranks).min(256).min(requests);
        let (asked, depth) = (settings.switch(&SHARED_RECEIVES)?, (room / 4).min(2048));
        // The providers deny having shared queues even where those work, so we try one.
        let shared = asked.unwrap_or(each < 32)
            && match Inbox::new(adapter, depth, 0) {
                Err(cause) if asked.is_some() => {
                    return Err(failure("make a shared receive queue", &adapter.name, cause));
                }
                trial => trial.is_ok(),
            };
        let (notice, receive, all_receives) = if shared {
            (Notice::Message, depth, depth)
        } else if has("DAT_IB_IMMED_DATA") && each > 0 {
            (Notice::Immediate, each, each * ranks)
        } else {
            (Notice::None, 0, 0)
        };
        // A post may be a write and a message.
        let wanted = settings.count(&SEND_DEPTH)? as u32;
        let send = 1u32 << wanted.min(requests / 2).min(room / 8).ilog2();
        let all_sends = (2 * send).saturating_mul(ranks).min(room / 4);
        let atomics = has("DAT_IB_FETCH_AND_ADD") && has("DAT_IB_CMP_AND_SWAP");
        let events = 2 * all_sends + all_receives + reserved;
        Ok(Self { notice, atomics, datagrams, send, all_sends, receive, events })
    }

    /// DAT has no call that joins a multicast group.
    fn datagram_support(&self) -> Result<DatagramSupport, &'static str> {
        self.datagrams.map(|link| DatagramSupport { max_len: link.max_len, ..Default::default() })
    }

    fn capabilities(&self, adapter: &Adapter) -> Capabilities {
        Capabilities {
            immediate: if self.notice == Notice::None {
                Immediate::None
            } else {
                Immediate::Bits32
            },
            inline: 0,
            max_transfer: adapter.limits.max_transfer.min(adapter.limits.max_message).min(1 << 30)
                as usize,
            ordered_writes: true,
            ordered_payload: usize::MAX,
            fragile_keys: false,
            read_alignment: 1,
            atomics: if self.atomics { Atomics::Device } else { Atomics::None },
            // DAT cannot chain posts, and takes locks for each.
            costly_posts: true,
        }
    }
}

fn describe(adapter: &Adapter) -> Vec<Attribute> {
    let limits = &adapter.limits;
    let mut attributes = vec![
        make::fixed("provider", &adapter.provider),
        make::fixed("address", adapter.address.ip()),
        make::fixed("extension_version", limits.extension_version),
        make::fixed("max_endpoints", limits.max_endpoints),
        make::fixed("max_events", limits.max_events),
    ];
    attributes.extend(
        adapter.traits.iter().map(|(name, value)| make::fixed(&name.to_ascii_lowercase(), value)),
    );
    attributes
}

/// Lists the adapters of `dat.conf`, or only the one that is set, and tries each.
pub fn survey(settings: &Settings) -> Result<Vec<Device>> {
    let entries = candidates(entries()?, settings)?;
    need_a_device()?;
    let report = |entry: (String, bool)| {
        let opened = open_entry(&entry, None);
        let adapter = opened.as_ref().ok();
        let plan = adapter.and_then(|adapter| Plan::new(adapter, settings, 1).ok());
        let mut attributes = adapter.map_or(Vec::new(), |adapter| describe(adapter));
        let support = plan.map(|plan| plan.datagram_support());
        attributes.extend(support.map(|it| it.map_or_else(lacking, DatagramSupport::attribute)));
        Device {
            name: entry.0,
            rdma: opened.is_ok(),
            capabilities: plan.zip(adapter).map(|(plan, adapter)| plan.capabilities(adapter)),
            attributes,
            problem: opened.err().map(|error| error.to_string()),
        }
    };
    Ok(entries.into_iter().map(report).collect())
}

/// Opens the adapter that the settings name, or else the first that works.
pub fn open(context: &Context) -> Result<Box<dyn Backend>> {
    let entries = candidates(entries()?, &context.settings)?;
    need_a_device()?;
    let mut errors = Vec::new();
    let opens = |entry| open_entry(entry, Some(context)).map_err(|error| errors.push(error)).ok();
    let Some(adapter) = entries.iter().find_map(opens) else {
        return Err(match errors.swap_remove(0) {
            only if errors.is_empty() => only,
            first => error!(
                Unavailable,
                "none of the {} adapters of dat.conf opens. The first: {first}",
                entries.len()
            ),
        });
    };
    let plan = Plan::new(&adapter, &context.settings, context.size as u32)?;
    tracing::info!("uDAPL uses {}", adapter.name);
    let counters = (0..context.endpoints).map(|_| Counters::default()).collect();
    let (context, lacks_datagrams) = (context.clone(), AtomicBool::new(false));
    Ok(Box::new(Dapl(Arc::new(Shared { adapter, context, plan, lacks_datagrams, counters }))))
}

/// What one port has counted.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Counters {
    pub work_requests: AtomicU64,
    pub signalled_requests: AtomicU64,
    pub immediates_received: AtomicU64,
    pub connections: AtomicU64,
}

/// What the ports have in common.
pub(crate) struct Shared {
    pub adapter: Arc<Adapter>,
    pub context: Context,
    pub plan: Plan,
    /// Whether a port has failed to make the UD endpoint that the plan has.
    pub lacks_datagrams: AtomicBool,
    /// By port.
    pub counters: Vec<Counters>,
}

struct Dapl(Arc<Shared>);

impl Backend for Dapl {
    fn name(&self) -> &'static str {
        "dapl"
    }

    fn capabilities(&self) -> Capabilities {
        self.0.plan.capabilities(&self.0.adapter)
    }

    fn agreed(&self) -> Vec<(String, String)> {
        let shares = if self.0.plan.notice == Notice::Message { "yes" } else { "no" };
        vec![("shared receives (PHOTON_DAPL_SHARED_RECEIVES)".into(), shares.into())]
    }

    fn datagrams(&self) -> DatagramSupport {
        let support = self.0.plan.datagram_support().ok();
        support.filter(|_| !self.0.lacks_datagrams.load(Relaxed)).unwrap_or_default()
    }

    fn open_port(&self, index: usize) -> Result<Box<dyn Port>> {
        if index >= self.0.counters.len() {
            return Err(error!(InvalidArgument, "there is no endpoint {index}"));
        }
        let port = DaplPort::new(&self.0, index);
        Ok(Box::new(
            port.map_err(|cause| {
                failure("make an endpoint's queues", &self.0.adapter.name, cause)
            })?,
        ))
    }

    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Result<Box<dyn Registration>> {
        let Shared { adapter, plan, .. } = &*self.0;
        let access = match access {
            Access::Local => abi::LOCAL_ACCESS,
            Access::Remote | Access::Rings if plan.atomics => {
                abi::REMOTE_ACCESS | abi::ATOMIC_ACCESS
            }
            Access::Remote | Access::Rings => abi::REMOTE_ACCESS,
            Access::ReadOnly => abi::READ_ACCESS,
        };
        // SAFETY: our caller makes the same promise.
        let memory = unsafe { Memory::new(adapter, start.as_ptr(), len, access) };
        Ok(Box::new(memory.map_err(|cause| {
            failure(&format!("register {}", size_text(len as u64)), &adapter.name, cause)
        })?))
    }

    fn attributes(&self) -> Vec<Attribute> {
        let Shared { adapter, plan, counters, .. } = &*self.0;
        let total = |name, counter: fn(&Counters) -> &AtomicU64| {
            make::fixed(name, counters.iter().map(|port| counter(port).load(Relaxed)).sum::<u64>())
        };
        let mut attributes = vec![
            make::fixed("adapter", &adapter.name),
            make::fixed("notice", format!("{:?}", plan.notice).to_ascii_lowercase()),
            make::fixed("send_depth", plan.send),
            make::fixed("receive_depth", plan.receive),
            make::fixed("completion_depth", plan.events),
            total("work_requests", |port| &port.work_requests),
            total("signalled_requests", |port| &port.signalled_requests),
            total("immediates_received", |port| &port.immediates_received),
            total("connections", |port| &port.connections),
        ];
        attributes.extend(describe(adapter));
        for (name, number) in names::counters() {
            match adapter.counter(number as usize) {
                Ok(value) => attributes
                    .push(make::fixed(&format!("adapter_{}", name.to_ascii_lowercase()), value)),
                Err(cause) => {
                    attributes
                        .push(make::fixed("adapter_counters", format!("not available: {cause}")));
                    break;
                }
            }
        }
        attributes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(set: &str, hint: &str) -> Result<String> {
        let mut settings = Settings::default();
        settings.set(ADAPTER.name, set);
        settings.set_hint(ADAPTER.name, hint);
        let entries = ["a", "b", "c"].map(|name| (name.to_owned(), false)).to_vec();
        Ok(candidates(entries, &settings)?.into_iter().map(|(name, _)| name).collect())
    }

    #[test]
    fn a_set_adapter_is_the_only_one_tried_and_a_hinted_one_the_first() {
        let orders = [("", ""), ("", "c"), ("", "x"), ("B", "c")]
            .map(|(set, hint)| order(set, hint).unwrap());
        assert_eq!(orders, ["abc", "cab", "abc", "b"]);
    }

    #[test]
    fn an_unknown_adapter_is_refused_with_the_choices() {
        assert!(
            order("x", "").unwrap_err().to_string().ends_with("an adapter of dat.conf: a, b, c")
        );
    }
}
