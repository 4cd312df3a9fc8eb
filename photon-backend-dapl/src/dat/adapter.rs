//! Adapters and registered memory.

use std::ffi::{CStr, CString};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};
use photon_core::backend::{DeviceKey, Registration, RemotePlace};
use photon_sys::backend::{Context, MOST_RETRIES, patient_ack_timeout};
use photon_sys::environment::with_defaults;
use photon_sys::{c_text, signals};

use super::abi::{
    self, AdapterFacts, Functions, Handle, ProviderFacts, ProviderInfo, Region, Status,
};
use super::dispatcher::Bell;
use super::{Failure, Outcome, Owned, check, load, loaded};
use super::{LOOPBACK, QUIET_PROVIDER};

fn padded_text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
}

/// The DAT 2 entries of `dat.conf`, in order, each with its claim to thread safety.
pub(crate) fn adapter_names(dat: &Functions) -> Vec<(String, bool)> {
    let mut count = 0;
    // SAFETY: given no room, the call fails and stores the number of entries.
    unsafe { (dat.registry_list_providers)(0, &mut count, null_mut()) };
    let mut entries = vec![ProviderInfo::zeroed(); count.max(0) as usize];
    let mut places: Vec<_> = entries.iter_mut().map(std::ptr::from_mut).collect();
    // SAFETY: there are `count` places, each for one entry. Those left zero are passed over below.
    unsafe { (dat.registry_list_providers)(count, &mut count, places.as_mut_ptr()) };
    let ours = entries.iter().filter(|entry| entry.major == 2);
    ours.map(|entry| (padded_text(&entry.name), entry.thread_safe != 0)).collect()
}

/// An adapter's address: a `sockaddr_in6` or less, whose meaning is the provider's.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SocketAddress([u32; 7]);

impl SocketAddress {
    pub fn ip(&self) -> IpAddr {
        let bytes = bytemuck::bytes_of(self);
        match bytemuck::pod_read_unaligned::<libc::sa_family_t>(&bytes[..2]).into() {
            libc::AF_INET => Ipv4Addr::from(self.0[1].to_ne_bytes()).into(),
            _ => Ipv6Addr::from(bytemuck::pod_read_unaligned::<[u8; 16]>(&bytes[8..24])).into(),
        }
    }
}

/// An open adapter and its protection zone.
pub(crate) struct Adapter {
    pub(super) zone: Owned,
    pub(super) raw: Owned,
    /// The bells that agents may ring for as long as the adapter is open.
    pub(super) bells: Mutex<Vec<Arc<Bell>>>,
    pub(super) dat: &'static Functions,
    /// The dispatcher of asynchronous errors, which the adapter owns.
    pub(super) errors: Handle,
    pub name: String,
    pub provider: String,
    pub address: SocketAddress,
    pub limits: AdapterFacts,
    /// Whether the provider may be `cma`.
    pub is_cma: bool,
    /// What the provider says of itself, as names and values.
    pub traits: Vec<(String, String)>,
}

// SAFETY: as for `Owned`; the pointer in `limits` is not used after `open`.
unsafe impl Send for Adapter {}
// SAFETY: as above.
unsafe impl Sync for Adapter {}

unsafe extern "C" fn close(adapter: Handle) -> Status {
    // SAFETY: the caller gives up an open adapter.
    load().map_or(0, |dat| unsafe { (dat.ia_close)(adapter, abi::CLOSE_ABRUPT) })
}

/// The provider's timer for a job's timeout, but no shorter than its own default. It asks for the most retries.
fn ack_timer(job: &Context) -> &'static CStr {
    match patient_ack_timeout(job.timeout, MOST_RETRIES) {
        ..=20 => c"DAPL_ACK_TIMER=20",
        21 => c"DAPL_ACK_TIMER=21",
        _ => c"DAPL_ACK_TIMER=22",
    }
}

impl Adapter {
    /// Opens an entry of `dat.conf`. For a `job` on one host, a provider that uses sockets keeps to
    /// loopback. For any other, its retries outlast the timeout.
    pub fn open(
        dat: &'static Functions,
        (name, thread_safe): (&str, bool),
        job: Option<&Context>,
    ) -> Outcome<Arc<Self>> {
        let defaults: &[_] = match job {
            None => &[QUIET_PROVIDER],
            Some(job) if job.one_host => &[QUIET_PROVIDER, LOOPBACK],
            Some(job) => &[QUIET_PROVIDER, ack_timer(job)],
        };
        let c_name = CString::new(name).unwrap_or_default();
        let (mut errors, mut limits, mut provider) =
            (null_mut(), AdapterFacts::zeroed(), ProviderFacts::zeroed());
        // SAFETY: every pointer is to a place of the declared type. The address and the named
        // attributes live as long as the adapter, and the zone is dropped before it.
        unsafe {
            let open = |place| {
                (dat.ia_openv)(c_name.as_ptr(), 256, &mut errors, place, 2, 0, thread_safe.into())
            };
            let raw = with_defaults(defaults, || {
                signals::blocked_without_sigpipe(|| Owned::new(close, open))
            })?;
            // Each time that it is unloaded with the provider, it leaves its devices open.
            std::mem::forget(loaded("librdmacm.so.1"));
            let (ours, theirs) = (abi::ALL_ADAPTER_FIELDS, abi::ALL_PROVIDER_FIELDS.into());
            check((dat.ia_query)(
                raw.handle,
                &mut errors,
                ours,
                &mut limits,
                theirs,
                &mut provider,
            ))?;
            let mut address = SocketAddress::zeroed();
            let len = match (*limits.address).sa_family.into() {
                libc::AF_INET => size_of::<libc::sockaddr_in>(),
                _ => size_of::<SocketAddress>(),
            };
            (&raw mut address).cast::<u8>().copy_from_nonoverlapping(limits.address.cast(), len);
            let traits =
                (0..provider.attribute_count.max(0) as usize).map(|n| *provider.attributes.add(n));
            Ok(Arc::new(Self {
                zone: Owned::new(dat.pz_free, |place| (dat.pz_create)(raw.handle, place))?,
                traits: traits.map(|named| (c_text(named.name), c_text(named.value))).collect(),
                provider: padded_text(&provider.name),
                name: name.to_owned(),
                is_cma: loaded("libdaplofa.so.2").is_some(),
                bells: Mutex::default(),
                raw,
                dat,
                errors,
                address,
                limits,
            }))
        }
    }

    /// Whether the provider has the IB extension of this name.
    pub fn has(&self, extension: &str) -> bool {
        self.limits.extension == abi::IB_EXTENSION
            && self.traits.iter().any(|(name, value)| name == extension && value == "TRUE")
    }

    /// Reads the library's own counter number `counter`.
    pub fn counter(&self, counter: usize) -> Outcome<u64> {
        if self.limits.extension != abi::IB_EXTENSION {
            return Err(Failure(abi::NOT_IMPLEMENTED));
        }
        let mut value = 0u64;
        // SAFETY: the operation takes the counter, the place for it, and whether to reset it.
        check(unsafe {
            (self.dat.extension_op)(
                self.raw.handle,
                abi::QUERY_COUNTERS_OP,
                counter as i32,
                &raw mut value,
                0,
            )
        })?;
        Ok(value)
    }

    /// Whether this process is a forked child of the one that opened the adapter.
    pub fn is_inherited(&self) -> bool {
        self.raw.is_inherited()
    }
}

/// A local memory region.
pub(crate) struct Memory {
    _raw: Owned,
    _adapter: Arc<Adapter>,
    pub(super) local_key: u32,
    remote: RemotePlace,
}

impl Memory {
    /// # Safety
    /// The memory stays as `access` needs it until the region is dropped.
    pub unsafe fn new(
        adapter: &Arc<Adapter>,
        start: *mut u8,
        len: usize,
        access: u32,
    ) -> Outcome<Self> {
        let (dat, region) = (adapter.dat, Region { start, ..Region::zeroed() });
        let (mut local_key, mut remote_key, mut covered, mut first) = (0, 0, 0, 0);
        let (ia, zone) = (adapter.raw.handle, adapter.zone.handle);
        // SAFETY: the caller vouches for the memory. The zeros ask for virtual addresses.
        let raw = unsafe {
            Owned::new(dat.lmr_free, |place| {
                (dat.lmr_create)(
                    ia,
                    0,
                    region,
                    len as u64,
                    zone,
                    access,
                    0,
                    place,
                    &mut local_key,
                    &mut remote_key,
                    &mut covered,
                    &mut first,
                )
            })
        }?;
        let remote = RemotePlace { address: start as u64, key: [remote_key.into(), 0] };
        Ok(Self { _raw: raw, _adapter: adapter.clone(), local_key, remote })
    }
}

impl Registration for Memory {
    fn local(&self, _: usize) -> DeviceKey {
        [u64::from(self.local_key), 0]
    }

    fn remote(&self, _: usize) -> RemotePlace {
        self.remote
    }
}
