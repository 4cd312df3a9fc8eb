//! Loads libfabric, and asks it what it offers.

use std::ffi::{CStr, CString, c_int};
use std::net::{IpAddr, SocketAddr};
use std::ptr::{NonNull, null, null_mut};
use std::sync::Mutex;

use photon_core::{Error, Result, error};
use photon_sys::backend::TIMEOUT;
use photon_sys::environment::with_defaults;
use photon_sys::settings::Settings;
use photon_sys::{c_text, lock, spare_descriptor};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::ffi::*;
use crate::{LIBRARY, variables};

/// The newest interface version whose meaning the backend was written for.
const INTERFACE: (u32, u32) = (1, 18);

/// A loaded libfabric. It is never unloaded: its providers leave threads and exit handlers.
pub struct Library {
    pub exports: Exports,
    /// Major and minor.
    pub version: (u32, u32),
    path: String,
    /// Its variables, which some providers read only when they are first asked.
    defaults: Vec<&'static CStr>,
}

/// What to ask `fi_getinfo` for.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    pub provider: Option<&'a str>,
    pub endpoint_type: c_int,
    pub caps: u64,
    pub mode: u64,
    pub mr_mode: c_int,
    pub order: u64,
}

impl Library {
    /// Loads the one that `settings` name, or returns what an earlier call loaded. Call it with signals
    /// shielded.
    pub fn load(settings: &Settings) -> Result<&'static Self> {
        let path = settings.text(&LIBRARY).unwrap_or(LIBRARY.default);
        static LOADED: Mutex<Vec<&'static Library>> = Mutex::new(Vec::new());
        let mut loaded = lock(&LOADED);
        if let Some(library) = loaded.iter().find(|library| library.path == path) {
            return Ok(library);
        }
        let exports = find_exports(path).map_err(|why| {
            error!(
                Unavailable,
                "cannot load libfabric 1.9 or later from {path}: {why}. Install the package \
                 libfabric1 (Debian, Ubuntu) or libfabric (Red Hat, SUSE, conda-forge), or give \
                 the library's path in {}",
                LIBRARY.name
            )
        })?;
        // SAFETY: `fi_version` has no preconditions.
        let version = unsafe { (exports.version)() };
        let version = (version >> 16, version & 0xffff);
        let defaults = variables::defaults(version, settings.time(&TIMEOUT)?.unwrap_or_default());
        let library =
            &*Box::leak(Box::new(Self { exports, version, path: path.to_owned(), defaults }));
        with_defaults(&library.defaults, || library.start());
        loaded.push(library);
        Ok(library)
    }

    /// The interface version to ask for, as `fi_getinfo` takes it.
    fn interface(&self) -> u32 {
        let (major, minor) = self.version.min(INTERFACE);
        major << 16 | minor
    }

    /// Has libfabric read its variables, which it does once, for the first question in a process.
    fn start(&self) {
        let (version, none, mut list) = (self.interface(), null_mut(), null_mut());
        // SAFETY: this question needs no hints, and its answer is ours to free.
        unsafe {
            if (self.exports.getinfo)(version, none, none, FI_PROV_ATTR_ONLY, null(), &mut list)
                == 0
            {
                (self.exports.freeinfo)(list);
            }
        }
    }

    /// What matches `query`, in libfabric's order of preference.
    pub fn offers(&'static self, query: &Query) -> Vec<Info> {
        self.offers_with(query, false)
    }

    /// The same, with one set of receives for all peers if it `shares_receives`.
    pub fn offers_with(&'static self, query: &Query, shares_receives: bool) -> Vec<Info> {
        let mut defaults = self.defaults.clone();
        defaults.extend(shares_receives.then_some(variables::SHARED_RECEIVES));
        let mut offers = with_defaults(&defaults, || self.ask(query));
        offers.iter_mut().for_each(|info| info.shares_receives = shares_receives);
        offers
    }

    fn ask(&'static self, query: &Query) -> Vec<Info> {
        let Ok(provider) = query.provider.map(CString::new).transpose() else { return Vec::new() };
        let mut found = Vec::new();
        // SAFETY: `fi_dupinfo(NULL)` gives zeroed hints with every attribute allocated. The name
        // is taken out again before they are freed. Each node of the answer is an allocation of
        // its own, so the list may be cut up.
        unsafe {
            let Some(hints) = (self.exports.dupinfo)(null()).as_mut() else { return found };
            hints.caps = query.caps;
            hints.mode = query.mode;
            (*hints.ep_attr).r#type = query.endpoint_type;
            (*hints.tx_attr).msg_order = query.order;
            (*hints.rx_attr).msg_order = query.order;
            let domain = &mut *hints.domain_attr;
            domain.mr_mode = query.mr_mode;
            domain.threading = FI_THREAD_DOMAIN;
            domain.data_progress = FI_PROGRESS_MANUAL;
            if query.endpoint_type != FI_EP_DGRAM {
                (*hints.tx_attr).op_flags = FI_DELIVERY_COMPLETE;
                domain.resource_mgmt = FI_RM_ENABLED;
            }
            (*hints.fabric_attr).prov_name =
                provider.as_ref().map_or(null_mut(), |name| name.as_ptr().cast_mut());
            let mut next = null_mut();
            let version = self.interface();
            if (self.exports.getinfo)(version, null_mut(), null_mut(), 0, hints, &mut next) == 0 {
                while let Some(info) = Info::adopt(self, next) {
                    next = std::mem::replace(&mut (*info.raw()).next, null_mut());
                    // Each post says for itself when it is to be reported.
                    (*(*info.raw()).tx_attr).op_flags = 0;
                    found.push(info);
                }
            }
            (*hints.fabric_attr).prov_name = null_mut();
            (self.exports.freeinfo)(hints);
        }
        found
    }

    /// libfabric's words for an error number of either sign, with the remedy where one is known.
    pub fn explain(&self, code: c_int) -> String {
        // SAFETY: `fi_strerror` takes any number and returns a C string.
        let words = unsafe { c_text((self.exports.strerror)(code.abs())) };
        match getrlimit(Resource::Nofile).current {
            Some(limit) if code.abs() == libc::EMFILE => {
                format!("{words}: the limit is {limit}. Raise it with `ulimit -n`")
            }
            _ => words,
        }
    }

    /// The error for a call that failed while trying to do `what`.
    #[cold]
    pub fn failure(&self, what: &str, code: c_int) -> Error {
        // Some providers report a lack of descriptors as a lack of memory.
        let no_descriptor = || spare_descriptor().err() == Some(Errno::MFILE);
        let code = if code.abs() == libc::ENOMEM && no_descriptor() { libc::EMFILE } else { code };
        let why = self.explain(code);
        match code.abs() {
            libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOSPC => {
                error!(Exhausted, "libfabric cannot {what}: {why}")
            }
            _ => error!(Transport, "libfabric cannot {what}: {why}"),
        }
    }
}

// `libloading` cannot ask for a symbol's version, on which the layout of `fi_info` depends.
fn find_exports(path: &str) -> Result<Exports, String> {
    let path = CString::new(path).map_err(|_| "the name holds a zero byte")?;
    // SAFETY: the user vouches for the library, whose versioned symbols have these types.
    unsafe {
        let handle = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
        if handle.is_null() {
            return Err(c_text(libc::dlerror()));
        }
        Ok(Exports {
            version: function(handle, c"fi_version", c"FABRIC_1.0")?,
            getinfo: function(handle, c"fi_getinfo", c"FABRIC_1.3")?,
            dupinfo: function(handle, c"fi_dupinfo", c"FABRIC_1.3")?,
            freeinfo: function(handle, c"fi_freeinfo", c"FABRIC_1.3")?,
            fabric: function(handle, c"fi_fabric", c"FABRIC_1.1")?,
            strerror: function(handle, c"fi_strerror", c"FABRIC_1.0")?,
        })
    }
}

/// # Safety
/// `handle` is from `dlopen`, and `F` is the function pointer type of the symbol.
unsafe fn function<F>(handle: Ptr, name: &CStr, version: &CStr) -> Result<F, String> {
    // SAFETY: as the caller promises.
    unsafe {
        let address = libc::dlvsym(handle, name.as_ptr(), version.as_ptr());
        if address.is_null() {
            return Err(format!("it has no {name:?} of version {version:?}"));
        }
        Ok(std::mem::transmute_copy(&address))
    }
}

/// The IP address and port in the bytes of a `sockaddr`, if that is what they are.
pub fn socket_address(bytes: &[u8]) -> Option<SocketAddr> {
    let family = c_int::from(u16::from_ne_bytes(*bytes.first_chunk()?));
    let port = u16::from_be_bytes(*bytes.get(2..)?.first_chunk()?);
    let ip = match family {
        libc::AF_INET => IpAddr::from(*bytes.get(4..)?.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*bytes.get(8..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(ip, port))
}

/// One `fi_info`: a provider on a device, or a request to connect.
pub struct Info {
    raw: NonNull<fi_info>,
    library: &'static Library,
    shares_receives: bool,
}

// SAFETY: it is plain data on the C heap.
unsafe impl Send for Info {}

impl Info {
    /// # Safety
    /// `raw` is null, or from `library` with all its attributes, and now belongs to the result.
    pub unsafe fn adopt(library: &'static Library, raw: *mut fi_info) -> Option<Self> {
        NonNull::new(raw).map(|raw| Self { raw, library, shares_receives: false })
    }

    pub fn raw(&self) -> *mut fi_info {
        self.raw.as_ptr()
    }

    pub fn top(&self) -> &fi_info {
        // SAFETY: the structure is owned by `self`.
        unsafe { self.raw.as_ref() }
    }

    pub fn attributes(&self) -> (&fi_tx_attr, &fi_rx_attr, &fi_ep_attr, &fi_domain_attr) {
        let top = self.top();
        // SAFETY: all attributes are there, and owned by `self`.
        unsafe { (&*top.tx_attr, &*top.rx_attr, &*top.ep_attr, &*top.domain_attr) }
    }

    pub fn provider(&self) -> String {
        // SAFETY: the attribute is there, and its name is null or a C string.
        unsafe { c_text((*self.top().fabric_attr).prov_name) }
    }

    pub fn fabric(&self) -> String {
        // SAFETY: as above.
        unsafe { c_text((*self.top().fabric_attr).name) }
    }

    /// Runs `open`, which opens a domain or an endpoint from it, with the variable that it was asked for with.
    pub fn opening<T>(&self, open: impl FnOnce() -> T) -> T {
        if self.shares_receives {
            with_defaults(&[variables::SHARED_RECEIVES], open)
        } else {
            open()
        }
    }

    /// The device, or for a provider on sockets the network interface.
    pub fn domain(&self) -> String {
        // SAFETY: the name is null or a C string.
        unsafe { c_text(self.attributes().3.name) }
    }

    /// The address to listen on, for a provider that uses IP addresses.
    pub fn ip(&self) -> Option<IpAddr> {
        let top = self.top();
        let is_ip = [FI_SOCKADDR, FI_SOCKADDR_IN, FI_SOCKADDR_IN6].contains(&top.addr_format);
        if !is_ip || top.src_addr.is_null() {
            return None;
        }
        // SAFETY: the address has the stated length.
        let bytes = unsafe { std::slice::from_raw_parts(top.src_addr.cast(), top.src_addrlen) };
        Some(socket_address(bytes)?.ip())
    }

    /// Sets the TCP port to listen on; with 0 the system chooses.
    pub fn set_port(&mut self, port: u16) {
        if self.ip().is_some() {
            // SAFETY: both kinds of IP address keep the port in their third and fourth byte.
            unsafe { self.top().src_addr.cast::<[u8; 2]>().add(1).write(port.to_be_bytes()) };
        }
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the structure is owned by `self`.
        unsafe { (self.library.exports.freeinfo)(self.raw()) };
    }
}
