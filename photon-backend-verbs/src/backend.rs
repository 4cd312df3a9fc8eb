//! Opening a device, and what all its ports share.

use std::io;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use ibverbs_sys::{IBV_ATOMIC_GLOB, IBV_ATOMIC_HCA};
use photon_core::backend::datagram::DatagramSupport;
use photon_core::backend::{
    Access, Atomics, Attribute, Backend, Capabilities, Immediate, Port, Registration,
};
use photon_core::{Error, Result, error, make};
use photon_sys::backend::{Context, MOST_RETRIES, patient_ack_timeout};
use photon_sys::datagrams::{Layout, MAX_LEN};
use photon_sys::lock;
use photon_sys::settings::{Setting, Settings, lock_limit_text, size_text, wrong};
use rustix::process::{Resource, getrlimit};

use crate::choice::Candidate;
use crate::counters::{Counters, NotReady};
use crate::handshake::{Address, Hello};
use crate::ibv::{
    self, CompletionQueue, Domain, Memory, Path, PortFacts, QueuePair, ReceiveQueue, Timers,
};
use crate::multicast::Network;
use crate::options::{self, *};
use crate::partition::Partition;
use crate::port::VerbsPort;
use crate::scan::{self, SOFT_ROCE, describe};

/// Vendors whose drivers post through the kernel: Soft-RoCE, and Omni-Path with its forerunner.
const KERNEL_POSTERS: [u32; 2] = [SOFT_ROCE, 0x1175];
/// `IBV_QPF_GRH_REQUIRED`, among a port's flags.
const GLOBAL_HEADER_REQUIRED: u8 = 1;
/// The attributes that can be changed, and the settings that they start from.
const TUNABLE: [(&str, Setting); 4] = [
    ("signal_interval", SIGNAL_INTERVAL),
    ("ack_timeout", ACK_TIMEOUT),
    ("retry_count", RETRY_COUNT),
    ("rnr_timer", RNR_TIMER),
];

/// The error for a call that failed while trying to `what`, on `device`.
pub(crate) fn failure(what: &str, device: &str, error: &io::Error) -> Error {
    let start = format!("cannot {what} on {device}");
    match (error.raw_os_error(), getrlimit(Resource::Memlock).current) {
        (Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN), Some(limit)) => {
            error!(Exhausted, "{start}: {}", lock_limit_text(limit))
        }
        (Some(libc::ENOMEM), None) => {
            error!(Exhausted, "{start}: the device or the host is out of memory")
        }
        (Some(libc::EMFILE), _) => {
            error!(Exhausted, "{start}: {error}. Raise the limit with `ulimit -n`")
        }
        (Some(libc::EFAULT), _) => {
            error!(InvalidArgument, "{start}: the memory is not mapped, or not writable")
        }
        _ => error!(Transport, "{start}: {error}"),
    }
}

/// The depths of a port's queues. Its completion queue has room for all that they hold.
#[derive(Clone, Copy)]
pub(crate) struct Depths {
    /// Requests to one peer.
    pub send: u32,
    /// Requests to all peers together.
    pub all_sends: u32,
    pub receive: u32,
    /// Datagrams, in each direction.
    pub datagram: u32,
}

impl Depths {
    fn new(device: &ibv::Context, context: &Context) -> Result<Self> {
        let (limits, ranks) = (&device.limits, context.size as u32);
        let (room, requests) = (limits.max_cqe as u32, limits.max_qp_wr as u32);
        let send = (context.settings.count(&SEND_DEPTH)? as u32).min(requests).min(room / 4);
        let receive = context.settings.count(&RECEIVE_DEPTH)? as u32;
        Ok(Self {
            send,
            all_sends: (2 * send).saturating_mul(ranks).min(8192.max(2 * send)).min(room / 2),
            // Some drivers keep one entry of a shared queue for themselves.
            receive: receive.min(limits.max_srq_wr as u32 - 1).min(room / 4),
            datagram: (4 * ranks).clamp(128, 512).min(requests).min(room / 16),
        })
    }

    pub fn completions(&self) -> u32 {
        // Datagrams count twice: those from before a restart of their queue pair may be left.
        self.all_sends + self.receive + 4 * self.datagram
    }
}

/// What the ports have in common.
pub(crate) struct Shared {
    pub domain: Arc<Domain>,
    /// The device and its port, as in `mlx5_0:1`.
    pub name: String,
    pub context: Context,
    pub path: Path,
    pub partition: Partition,
    pub depths: Depths,
    pub inline: u32,
    pub datagrams: DatagramSupport,
    /// Where groups live, if the port has multicast.
    pub network: Option<Network>,
    /// The values of [`TUNABLE`]: for links over a wire, and for those within this port.
    tunable: [[AtomicU32; TUNABLE.len()]; 2],
}

impl Shared {
    #[inline]
    pub fn signal_interval(&self) -> u32 {
        self.tunable[0][0].load(Relaxed)
    }

    /// Whether packets to `peer` never leave this port, and so are lost only if it has gone.
    pub fn is_looped(&self, peer: &Address) -> bool {
        (peer.gid, peer.lid) == (self.path.own.gid, self.path.own.lid)
    }

    pub fn timers(&self, peer: &Address) -> Timers {
        let [_, ack_timeout, retry_count, rnr_timer] = self.tunable
            [usize::from(self.is_looped(peer))]
        .each_ref()
        .map(|value| value.load(Relaxed) as u8);
        Timers { ack_timeout, retry_count, rnr_timer }
    }
}

/// The `ibv_mtu` to use.
fn mtu(port: &Candidate, facts: &PortFacts, settings: &Settings) -> Result<u32> {
    let Some(bytes) = settings.number(&MTU)? else { return Ok(facts.active_mtu) };
    (1..=facts.active_mtu).find(|code| 128 << code == bytes).ok_or_else(|| {
        let most = 128 << facts.active_mtu;
        wrong(
            &MTU,
            &bytes.to_string(),
            format_args!("a power of two from 256 to {most} on {}", port.name()),
        )
    })
}

/// What a port's datagrams can do with these settings, and where its groups live.
pub(crate) fn datagrams(
    device: &ibv::Context,
    port: &Candidate,
    facts: &PortFacts,
    settings: &Settings,
) -> Result<(DatagramSupport, Option<Network>)> {
    let (gid, partition) = port.address(settings)?;
    let wanted = settings.switch(&MULTICAST)? == Some(true);
    let network = wanted.then(|| Network::of(device, gid, partition.key)).flatten();
    let support = DatagramSupport {
        max_len: MAX_LEN.min(128 << mtu(port, facts, settings)?),
        multicast: network.is_some(),
        subnet: network.map_or(0, Network::subnet),
    };
    Ok((support, network))
}

/// The inline size, up to `wanted`, that the device grants. It can be learnt only by trying: most drivers
/// refuse too much, but those of Omni-Path and hns succeed and grant less.
fn inline_size(domain: &Arc<Domain>, depth: u32, mut wanted: u32) -> io::Result<u32> {
    let completions = CompletionQueue::new(domain, 1, 0)?;
    let receives = ReceiveQueue::new(domain, 1, 0)?;
    loop {
        match QueuePair::reliable(&completions, &receives, 0, depth, wanted) {
            Ok(pair) => return Ok(wanted.min(pair.inline)),
            Err(_) if wanted > 0 => wanted = (wanted - 1) / 32 * 32,
            Err(error) => return Err(error),
        }
    }
}

/// Opens the port that the settings name, or else the best.
pub fn open(context: &Context) -> Result<Box<dyn Backend>> {
    let settings = &context.settings;
    let (device, port, facts) = scan::chosen(settings)?;
    let (name, limits) = (port.name(), device.limits);

    let ((gid, partition), mtu) = (port.address(settings)?, mtu(&port, &facts, settings)?);
    let path = Path {
        own: Address {
            gid: gid.address.octets(),
            queue_pair: [0; 4],
            lid: facts.lid.to_le_bytes(),
            mtu: mtu as u8,
            responder_depth: limits.max_qp_rd_atom.min(16) as u8,
            ethernet: port.is_ethernet().into(),
        },
        port: port.port,
        gid_index: gid.index,
        pkey_index: partition.index,
        service_level: settings.count(&SERVICE_LEVEL)? as u8,
        traffic_class: settings.count(&TRAFFIC_CLASS)? as u8,
        always_global: port.is_ethernet() || facts.flags & GLOBAL_HEADER_REQUIRED != 0,
        initiator_depth: limits.max_qp_init_rd_atom.min(16) as u8,
        secret: context.job as u32,
    };
    let (mut datagrams, network) = datagrams(&device, &port, &facts, settings)?;
    // Every rank of the host may join one group.
    datagrams.multicast &= context.local_size <= limits.max_mcast_qp_attach.max(0) as usize;
    let mut depths = Depths::new(&device, context)?;
    let wanted = Layout::of_queue_pair(depths.datagram as usize, datagrams.max_len);
    if let Some(layout) = wanted.affordable(context.endpoints) {
        datagrams.max_len = layout.max_len;
    } else {
        // The queue pair then serves only the handshake.
        datagrams = DatagramSupport { max_len: size_of::<Hello>(), ..Default::default() };
        depths.datagram = depths.datagram.min(16.max(4 * context.size as u32));
    }
    let tune = |retries: u64| -> Result<_> {
        let retries = settings.number(&RETRY_COUNT)?.unwrap_or(retries);
        // Soft-RoCE outlasts any timeout with the most retries, so it need not wait longer for each.
        let unaided = match retries == MOST_RETRIES && limits.vendor_id != SOFT_ROCE {
            true => patient_ack_timeout(context.timeout, retries),
            false => options::ack_timeout(context.timeout, context.one_host, retries),
        };
        let ack_timeout = settings.number(&ACK_TIMEOUT)?.unwrap_or(unaided);
        let values =
            [settings.count(&SIGNAL_INTERVAL)?, ack_timeout, retries, settings.count(&RNR_TIMER)?];
        Ok(values.map(|value| AtomicU32::new(value as u32)))
    };
    let tunable = [tune(MOST_RETRIES)?, tune(MOST_RETRIES - 1)?];

    let mut fixed = vec![make::fixed("device", &name)];
    fixed.extend(describe(&device, &port, Some(gid), mtu));
    let not_ready = NotReady::start(&device.folder, port.port);
    let domain =
        Domain::new(device).map_err(|error| failure("make a protection domain", &name, &error))?;
    let inline = inline_size(&domain, depths.send, settings.count(&INLINE)? as u32)
        .map_err(|error| failure("make a queue pair", &name, &error))?;
    let capabilities = Capabilities {
        immediate: Immediate::Bits32,
        inline: inline as usize,
        max_transfer: facts.max_msg_sz.min(1 << 30) as usize,
        ordered_writes: true,
        ordered_payload: usize::MAX,
        fragile_keys: false,
        read_alignment: 1,
        atomics: match limits.atomic_cap {
            IBV_ATOMIC_GLOB => Atomics::Coherent,
            IBV_ATOMIC_HCA => Atomics::Device,
            _ => Atomics::None,
        },
        costly_posts: settings
            .switch(&GATHER)?
            .unwrap_or(KERNEL_POSTERS.contains(&limits.vendor_id)),
    };
    fixed.extend([
        make::fixed("lid", facts.lid),
        make::fixed("pkey", format_args!("{:#x}", partition.key)),
        make::fixed("service_level", path.service_level),
        make::fixed("traffic_class", path.traffic_class),
        make::fixed("inline_size", inline),
        make::fixed("max_transfer", capabilities.max_transfer),
        make::fixed("send_depth", depths.send),
        make::fixed("receive_depth", depths.receive),
        make::fixed("completion_depth", depths.completions()),
        make::fixed("read_depth", path.initiator_depth),
    ]);
    tracing::info!("verbs uses {name}, GID {gid}");
    let shared = Arc::new(Shared {
        domain,
        name,
        context: context.clone(),
        path,
        partition,
        depths,
        inline,
        datagrams,
        network,
        tunable,
    });
    Ok(Box::new(Verbs { shared, capabilities, fixed, not_ready, counters: Mutex::default() }))
}

struct Verbs {
    shared: Arc<Shared>,
    capabilities: Capabilities,
    fixed: Vec<Attribute>,
    not_ready: NotReady,
    counters: Mutex<Vec<Arc<Counters>>>,
}

impl Backend for Verbs {
    fn name(&self) -> &'static str {
        "verbs"
    }

    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn agreed(&self) -> Vec<(String, String)> {
        let layer = if self.shared.path.own.ethernet != 0 { "Ethernet" } else { "InfiniBand" };
        let partition = format!("{:#x}", self.shared.partition.number());
        vec![
            ("the port's link layer (PHOTON_VERBS_DEVICE)".into(), layer.into()),
            ("the partition (PHOTON_VERBS_PKEY)".into(), partition),
        ]
    }

    fn datagrams(&self) -> DatagramSupport {
        self.shared.datagrams
    }

    fn open_port(&self, index: usize) -> Result<Box<dyn Port>> {
        let counters = Arc::<Counters>::default();
        let port = VerbsPort::new(&self.shared, index, counters.clone()).map_err(|error| {
            // A completion and a receive each take up to 64 bytes.
            let Shared { depths, datagrams, .. } = &*self.shared;
            let bytes = u64::from(depths.completions() + depths.receive) * 64
                + u64::from(depths.datagram) * datagrams.max_len as u64;
            let what = format!(
                "make an endpoint's queues, of about {},",
                size_text(bytes.next_multiple_of(1024))
            );
            failure(&what, &self.shared.name, &error)
        })?;
        lock(&self.counters).push(counters);
        Ok(Box::new(port))
    }

    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Result<Box<dyn Registration>> {
        // SAFETY: our caller makes the same promise.
        match unsafe { Memory::new(&self.shared.domain, start.as_ptr(), len, access) } {
            Ok(memory) => Ok(Box::new(memory)),
            Err(error) => Err(failure(
                &format!("register {}", size_text(len as u64)),
                &self.shared.name,
                &error,
            )),
        }
    }

    fn attributes(&self) -> Vec<Attribute> {
        let mut attributes = self.fixed.clone();
        let tunable = TUNABLE.iter().zip(&self.shared.tunable[0]);
        attributes
            .extend(tunable.map(|((name, _), value)| make::settable(name, value.load(Relaxed))));
        attributes.extend(Counters::totals(&lock(&self.counters)));
        attributes.push(self.not_ready.attribute());
        attributes
    }

    fn set_attribute(&self, name: &str, value: &str) -> Result<()> {
        let Some(place) = TUNABLE.iter().position(|(known, _)| *known == name) else {
            return Err(error!(Setting, "the attribute {name} of verbs cannot be set"));
        };
        let number = TUNABLE[place].1.read_attribute(TUNABLE[place].0, value)?;
        self.shared.tunable.iter().for_each(|values| values[place].store(number as u32, Relaxed));
        Ok(())
    }
}
