//! What a provider says of the card behind a domain.

use crate::ffi::*;
use crate::library::Info;

/// All of it is optional.
#[derive(Clone, Debug, Default)]
pub struct Nic {
    pub megabits: u32,
    pub down: bool,
    /// Such as `0000:41:00.0`.
    pub pci: Option<String>,
}

impl Nic {
    pub fn of(info: &Info) -> Self {
        // SAFETY: each of these is null, or owned by `info`.
        let (bus, link) = unsafe {
            let Some(nic) = info.top().nic.cast::<fid_nic>().as_ref() else {
                return Self::default();
            };
            (nic.bus_attr.as_ref(), nic.link_attr.as_ref())
        };
        let address = |bus: &fi_bus_attr| {
            let fi_pci_attr { domain_id, bus_id, device_id, function_id } = bus.attr;
            format!("{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}")
        };
        Self {
            megabits: link.and_then(|link| (link.speed / 1_000_000).try_into().ok()).unwrap_or(0),
            down: link.is_some_and(|link| link.state == FI_LINK_DOWN),
            pci: bus.filter(|bus| bus.bus_type == FI_BUS_PCI).map(address),
        }
    }
}
