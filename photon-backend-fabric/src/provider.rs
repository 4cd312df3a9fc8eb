//! What the backend knows of each provider, beyond what `fi_getinfo` admits.

use photon_core::backend::{Atomics, Capabilities, Immediate};

use crate::ffi::*;
use crate::library::{Info, Library, Query};

/// Asks verbs to keep a registration out of its cache, where it would outlive `fi_close` and go
/// stale after `munmap`. It is one of the bits reserved for providers, and others refuse it.
const UNCACHED: u64 = 1 << 60;

/// Providers in the order in which they are chosen unaided.
const BY_PREFERENCE: [&str; 8] =
    ["cxi", "efa", "opx", "psm2", "verbs;ofi_rxm", "net", "tcp;ofi_rxm", "sockets"];

/// A provider, by libfabric's name for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Provider {
    pub name: String,
}

impl Provider {
    /// The provider that a person means by `typed`, in libfabric `version`.
    pub fn named(typed: &str, version: (u32, u32)) -> Self {
        let typed = typed.to_ascii_lowercase();
        let layers = typed.split([';', ',', ':', '+', ' ']).filter(|layer| !layer.is_empty());
        let layers: Vec<_> = layers.map(|layer| layer.trim_start_matches("ofi_")).collect();
        // In 1.18 `net` replaced the older `tcp`, and took its name.
        let name = match layers[..] {
            ["net" | "tcp"] if version >= (1, 18) => "tcp".to_owned(),
            ["tcp" | "rxm"] => "tcp;ofi_rxm".to_owned(),
            ["verbs"] => "verbs;ofi_rxm".to_owned(),
            ["udp"] => "udp;ofi_rxd".to_owned(),
            _ => layers.join(";ofi_"),
        };
        Self { name }
    }

    pub fn by_preference(version: (u32, u32)) -> impl Iterator<Item = Self> {
        BY_PREFERENCE.into_iter().map(move |name| Self::named(name, version))
    }

    /// The lowest of its layers.
    pub fn core(&self) -> &str {
        self.name.split(';').next().unwrap_or_default()
    }

    /// Whether the CPU moves the bytes, through sockets.
    pub fn is_software(&self) -> bool {
        ["net", "tcp", "sockets", "udp"].contains(&self.core())
    }

    /// Whether the backend makes the connections itself, and so can refuse, watch and cut each.
    pub fn is_connected(&self) -> bool {
        ["net", "tcp"].contains(&self.name.as_str())
    }

    /// Whether it hides connections behind one endpoint, and makes a broken one anew unasked.
    pub fn reconnects(&self) -> bool {
        self.name.ends_with(";ofi_rxm")
    }

    /// Whether a completion or an immediate makes the completion queue's descriptor readable.
    pub fn wakes_sleepers(&self) -> bool {
        self.reconnects()
    }

    /// Whether a failed write ends the stream. Elsewhere later writes would land all the same.
    fn is_stream(&self) -> bool {
        self.is_connected() || self.reconnects()
    }

    /// Whether it keeps writes of any length in order, if it is asked to.
    fn orders_writes(&self) -> bool {
        self.is_stream() || self.core() == "cxi"
    }

    /// Whether a key can be closed under peers' transfers: a card checks it for each packet, and the
    /// release [outwaits](crate::registration) a stream. The others check it once and keep the
    /// address, and `efa` and `opx` crash on one that they do not know.
    fn has_sturdy_keys(&self) -> bool {
        self.is_stream() || self.core() == "cxi"
    }

    /// Others advertise atomics and lack them (`net`), give up ordering for them (`ofi_rxm`), crash on
    /// them (`ofi_rxd`), or cannot be asked which they have (`opx`).
    fn has_atomics(&self) -> bool {
        ["cxi", "psm2", "sockets"].contains(&self.name.as_str())
    }

    /// `cxi` and `opx` state a width that, in most versions, only their sends carry. On verbs an
    /// immediate uses up a receive. If the connection is closing, `ofi_rxm` posts that again on what
    /// it has freed, and crashes; with shared receives, none arrives on Soft-RoCE.
    fn has_immediates(&self) -> bool {
        !["cxi", "opx", "verbs"].contains(&self.core())
    }

    /// Whether a job of `size` ranks may pin less with one set of receives for all peers, which takes
    /// 64 MiB, than with 2 MiB for each.
    pub fn shares_receives(&self, size: usize) -> bool {
        self.name == "verbs;ofi_rxm" && size > 32
    }

    /// Whether it aborts on an error that belongs to no operation, unless there is an event queue.
    /// Not all the others take one.
    pub fn needs_events(&self) -> bool {
        self.core() == "efa"
    }

    /// Whether it looks each buffer up in a cache of its own, or pins it anew, unless it is
    /// [told](crate::object::Domain::use_descriptors) that descriptors are good.
    pub fn ignores_descriptors(&self) -> bool {
        self.core() == "cxi"
    }

    /// The keys below this take a faster path of the card.
    pub fn fast_keys(&self) -> u64 {
        if self.core() == "cxi" { 100 } else { 0 }
    }

    pub fn registration_flags(&self) -> u64 {
        if self.core() == "verbs" { UNCACHED } else { 0 }
    }

    /// The provider's devices, under the most demanding request that it accepts.
    pub fn offers(&self, library: &'static Library, shares_receives: bool) -> Vec<Info> {
        let connected = self.is_connected();
        let mut mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_ENDPOINT;
        // Given the choice of key, cxi caches registrations.
        if self.core() != "cxi" {
            mr_mode |= FI_MR_PROV_KEY;
        }
        // Otherwise efa reaches its own host through libfabric's `shm`, with its files and signals.
        let reach = if self.core() == "efa" { FI_REMOTE_COMM } else { 0 };
        let plain = Query {
            provider: Some(&self.name),
            endpoint_type: if connected { FI_EP_MSG } else { FI_EP_RDM },
            caps: FI_RMA | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE | reach,
            mode: FI_CONTEXT | FI_CONTEXT2,
            mr_mode,
            order: 0,
        };
        let receiving = Query {
            caps: plain.caps | FI_MSG | FI_RECV | FI_TRANSMIT,
            mode: plain.mode | FI_RX_CQ_DATA,
            ..plain
        };
        let atomics = if self.has_atomics() { FI_ATOMIC } else { 0 };
        let ordered = Query { caps: plain.caps | atomics, order: FI_ORDER_RMA_WAW, ..plain };
        let queries = [
            self.orders_writes().then_some(ordered),
            self.has_atomics().then_some(Query { order: 0, ..ordered }),
            Some(plain),
            (!connected).then_some(receiving),
        ];
        let ask = |query| {
            let mut offers = library.offers_with(&query, shares_receives);
            // The answer also holds utility providers stacked on the one that was named. On
            // `efa-direct` no write reaches a rank that has not made contact itself.
            offers.retain(|info| {
                info.provider().eq_ignore_ascii_case(&self.name) && info.fabric() != "efa-direct"
            });
            Some(offers).filter(|offers| !offers.is_empty())
        };
        queries.into_iter().flatten().find_map(ask).unwrap_or_default()
    }

    /// What the provider can do on the device that `info` describes.
    pub fn capabilities(&self, info: &Info) -> Capabilities {
        let (transmit, _, endpoint, domain) = info.attributes();
        // Kernels and cards count a transfer's bytes in 31 bits.
        let max_transfer = endpoint.max_msg_size.min(1 << 30);
        let ordered = transmit.msg_order & (FI_ORDER_WAW | FI_ORDER_RMA_WAW) != 0
            && endpoint.max_order_waw_size >= max_transfer;
        let atomics = self.has_atomics() && info.top().caps & FI_ATOMIC != 0;
        Capabilities {
            immediate: match domain.cq_data_size {
                8.. if self.has_immediates() => Immediate::Bits64,
                4.. if self.has_immediates() => Immediate::Bits32,
                _ => Immediate::None,
            },
            // efa's inject size is for sends: its writes may take less, or nothing.
            inline: if self.core() == "efa" { 0 } else { transmit.inject_size.min(max_transfer) },
            max_transfer,
            ordered_writes: ordered && self.orders_writes(),
            ordered_payload: if self.is_stream() { usize::MAX } else { 0 },
            fragile_keys: !self.has_sturdy_keys(),
            read_alignment: 1,
            atomics: if atomics { Atomics::Device } else { Atomics::None },
            costly_posts: self.is_software(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn providers_are_read_as_people_type_them() {
        let name = |typed, version| Provider::named(typed, version).name;
        for typed in ["tcp;ofi_rxm", "TCP;RXM", "tcp, ofi_rxm", "tcp", "rxm"] {
            assert_eq!(name(typed, (1, 17)), "tcp;ofi_rxm", "{typed}");
        }
        assert_eq!(name("Net", (1, 17)), "net");
        assert_eq!(name("net", (2, 0)), "tcp");
        assert_eq!(name("tcp;ofi_rxm", (2, 0)), "tcp;ofi_rxm");
        assert_eq!(name("verbs", (1, 17)), "verbs;ofi_rxm");
        assert_eq!(name("CXI", (1, 15)), "cxi");
    }
}
