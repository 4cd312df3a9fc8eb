//! The part of libfabric's ABI that the backend uses, at symbol version `FABRIC_1.3`.
//!
//! Nearly all of libfabric's calls are inline functions that go through a table in the object. The
//! tables here end at the last entry that is used. The test at the bottom holds every offset and
//! constant against the installed headers.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_void};

use libc::iovec;

pub type Ptr = *mut c_void;

macro_rules! constants {
    ($($ty:ty { $($name:ident = $value:expr;)* })*) => {
        $($(pub const $name: $ty = $value;)*)*

        #[cfg(test)]
        const CONSTANTS: &[(&str, u64)] = &[$($((stringify!($name), $name as u64),)*)*];
    };
}

/// Declares C structures. A `whole` one is allocated here, so its size matters too.
macro_rules! structures {
    ($($extent:ident $name:ident { $($field:ident: $ty:ty,)* })*) => {
        $(#[repr(C)]
        #[allow(dead_code)]
        pub struct $name { $(pub $field: $ty,)* })*

        #[cfg(test)]
        const STRUCTURES: &[tests::Structure] = &[$(tests::Structure {
            name: stringify!($name),
            extent: stringify!($extent),
            size: size_of::<$name>(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$ty>()),)*],
        },)*];
    };
}

constants! {
    u64 {
        FI_MSG = 1 << 1;
        FI_RMA = 1 << 2;
        FI_ATOMIC = 1 << 4;
        FI_READ = 1 << 8;
        FI_WRITE = 1 << 9;
        FI_RECV = 1 << 10;
        FI_TRANSMIT = 1 << 11;
        FI_REMOTE_READ = 1 << 12;
        FI_REMOTE_WRITE = 1 << 13;
        FI_REMOTE_CQ_DATA = 1 << 17;
        FI_COMPLETION = 1 << 24;
        FI_INJECT = 1 << 25;
        FI_INJECT_COMPLETE = 1 << 26;
        FI_TRANSMIT_COMPLETE = 1 << 27;
        FI_DELIVERY_COMPLETE = 1 << 28;
        FI_REMOTE_COMM = 1 << 52;
        FI_CONTEXT2 = 1 << 52;
        FI_PROV_ATTR_ONLY = 1 << 54;
        FI_RX_CQ_DATA = 1 << 56;
        FI_MSG_PREFIX = 1 << 58;
        FI_CONTEXT = 1 << 59;
        FI_FETCH_ATOMIC = 1 << 58;
        FI_COMPARE_ATOMIC = 1 << 59;
        FI_ORDER_WAW = 1 << 4;
        FI_ORDER_RMA_WAW = 1 << 35;
        FI_ADDR_UNSPEC = u64::MAX;
    }
    u32 {
        FI_SOCKADDR = 1;
        FI_SOCKADDR_IN = 2;
        FI_SOCKADDR_IN6 = 3;
        FI_CONNREQ = 1;
        FI_CONNECTED = 2;
    }
    c_int {
        FI_MR_LOCAL = 1 << 2;
        FI_MR_VIRT_ADDR = 1 << 4;
        FI_MR_ALLOCATED = 1 << 5;
        FI_MR_PROV_KEY = 1 << 6;
        FI_MR_ENDPOINT = 1 << 9;
        FI_BUS_PCI = 1;
        FI_LINK_DOWN = 1;
        FI_EP_MSG = 1;
        FI_EP_DGRAM = 2;
        FI_EP_RDM = 3;
        FI_PROGRESS_MANUAL = 2;
        FI_THREAD_DOMAIN = 3;
        FI_RM_ENABLED = 2;
        FI_WAIT_NONE = 0;
        FI_WAIT_FD = 3;
        FI_CQ_FORMAT_DATA = 3;
        FI_GETWAIT = 5;
        FI_ENABLE = 6;
        FI_UINT64 = 7;
        FI_SUM = 2;
        FI_CSWAP = 12;
        FI_EAGAIN = libc::EAGAIN;
        FI_EAVAIL = 259;
        FI_ENOKEY = 266;
    }
}

structures! {
    whole fi_info {
        next: *mut fi_info, caps: u64, mode: u64, addr_format: u32, src_addrlen: usize,
        dest_addrlen: usize, src_addr: Ptr, dest_addr: Ptr, handle: *mut fid,
        tx_attr: *mut fi_tx_attr, rx_attr: *mut fi_rx_attr, ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr, fabric_attr: *mut fi_fabric_attr, nic: Ptr,
    }
    head fi_tx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64, inject_size: usize,
        size: usize, iov_limit: usize, rma_iov_limit: usize,
    }
    head fi_rx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        total_buffered_recv: usize, size: usize,
    }
    head fi_ep_attr {
        r#type: c_int, protocol: u32, protocol_version: u32, max_msg_size: usize,
        msg_prefix_size: usize, max_order_raw_size: usize, max_order_war_size: usize,
        max_order_waw_size: usize,
    }
    head fi_domain_attr {
        domain: Ptr, name: *mut c_char, threading: c_int, control_progress: c_int,
        data_progress: c_int, resource_mgmt: c_int, av_type: c_int, mr_mode: c_int,
        mr_key_size: usize, cq_data_size: usize,
    }
    head fi_fabric_attr { fabric: Ptr, name: *mut c_char, prov_name: *mut c_char, }
    head fid_nic { fid: fid, device_attr: Ptr, bus_attr: *const fi_bus_attr, link_attr: *const fi_link_attr, }
    head fi_bus_attr { bus_type: c_int, attr: fi_pci_attr, }
    whole fi_pci_attr { domain_id: u16, bus_id: u8, device_id: u8, function_id: u8, }
    head fi_link_attr { address: Ptr, mtu: usize, speed: usize, state: c_int, }

    whole fid { fclass: usize, context: Ptr, ops: *const fi_ops, }
    head fi_ops {
        size: usize,
        close: unsafe extern "C" fn(*mut fid) -> c_int,
        bind: unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int,
        control: unsafe extern "C" fn(*mut fid, c_int, Ptr) -> c_int,
        ops_open: unsafe extern "C" fn(*mut fid, *const c_char, u64, *mut Ptr, Ptr) -> c_int,
    }

    head fid_fabric { fid: fid, ops: *const fi_ops_fabric, }
    head fi_ops_fabric {
        size: usize,
        domain: unsafe extern "C" fn(*mut fid_fabric, *mut fi_info, *mut *mut fid_domain, Ptr) -> c_int,
        passive_ep: unsafe extern "C" fn(*mut fid_fabric, *mut fi_info, *mut *mut fid_pep, Ptr) -> c_int,
        eq_open: unsafe extern "C" fn(*mut fid_fabric, *mut fi_eq_attr, *mut *mut fid_eq, Ptr) -> c_int,
        wait_open: Ptr,
        trywait: Option<unsafe extern "C" fn(*mut fid_fabric, *mut *mut fid, c_int) -> c_int>,
    }

    head fid_domain { fid: fid, ops: *const fi_ops_domain, mr: *const fi_ops_mr, }
    head fi_ops_domain {
        size: usize,
        av_open: unsafe extern "C" fn(*mut fid_domain, *mut fi_av_attr, *mut *mut fid_av, Ptr) -> c_int,
        cq_open: unsafe extern "C" fn(*mut fid_domain, *mut fi_cq_attr, *mut *mut fid_cq, Ptr) -> c_int,
        endpoint: unsafe extern "C" fn(*mut fid_domain, *mut fi_info, *mut *mut fid_ep, Ptr) -> c_int,
        scalable_ep: Ptr, cntr_open: Ptr, poll_open: Ptr, stx_ctx: Ptr, srx_ctx: Ptr,
        query_atomic: Option<unsafe extern "C" fn(*mut fid_domain, c_int, c_int, *mut fi_atomic_attr, u64) -> c_int>,
    }
    whole fi_atomic_attr { count: usize, size: usize, }

    head fid_mr { fid: fid, mem_desc: Ptr, key: u64, }
    head fi_ops_mr {
        size: usize,
        reg: unsafe extern "C" fn(*mut fid, Ptr, usize, u64, u64, u64, u64, *mut *mut fid_mr, Ptr) -> c_int,
    }

    whole fi_av_attr {
        r#type: c_int, rx_ctx_bits: c_int, count: usize, ep_per_node: usize, name: Ptr,
        map_addr: Ptr, flags: u64,
    }
    head fid_av { fid: fid, ops: *const fi_ops_av, }
    head fi_ops_av {
        size: usize,
        insert: unsafe extern "C" fn(*mut fid_av, *const u8, usize, *mut u64, u64, Ptr) -> c_int,
        insertsvc: Ptr, insertsym: Ptr,
        remove: unsafe extern "C" fn(*mut fid_av, *mut u64, usize, u64) -> c_int,
    }

    whole fi_cq_attr {
        size: usize, flags: u64, format: c_int, wait_obj: c_int, signaling_vector: c_int,
        wait_cond: c_int, wait_set: Ptr,
    }
    whole fi_cq_data_entry { op_context: Ptr, flags: u64, len: usize, buf: Ptr, data: u64, }
    whole fi_cq_err_entry {
        op_context: Ptr, flags: u64, len: usize, buf: Ptr, data: u64, tag: u64, olen: usize,
        err: c_int, prov_errno: c_int, err_data: Ptr, err_data_size: usize,
    }
    head fid_cq { fid: fid, ops: *const fi_ops_cq, }
    head fi_ops_cq {
        size: usize,
        read: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_data_entry, usize) -> isize,
        readfrom: Ptr,
        readerr: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize,
    }

    whole fi_eq_attr {
        size: usize, flags: u64, wait_obj: c_int, signaling_vector: c_int, wait_set: Ptr,
    }
    whole fi_eq_cm_entry { fid: *mut fid, info: *mut fi_info, }
    whole fi_eq_err_entry {
        fid: *mut fid, context: Ptr, data: u64, err: c_int, prov_errno: c_int, err_data: Ptr,
        err_data_size: usize,
    }
    head fid_eq { fid: fid, ops: *const fi_ops_eq, }
    head fi_ops_eq {
        size: usize,
        read: unsafe extern "C" fn(*mut fid_eq, *mut u32, Ptr, usize, u64) -> isize,
        readerr: unsafe extern "C" fn(*mut fid_eq, *mut fi_eq_err_entry, u64) -> isize,
        write: Ptr,
        sread: unsafe extern "C" fn(*mut fid_eq, *mut u32, Ptr, usize, c_int, u64) -> isize,
    }

    head fid_pep { fid: fid, ops: Ptr, cm: *const fi_ops_cm, }
    head fid_ep {
        fid: fid, ops: Ptr, cm: *const fi_ops_cm, msg: *const fi_ops_msg, rma: *const fi_ops_rma,
        tagged: Ptr, atomic: *const fi_ops_atomic,
    }
    head fi_ops_cm {
        size: usize, setname: Ptr,
        getname: unsafe extern "C" fn(*mut fid, *mut u8, *mut usize) -> c_int,
        getpeer: Ptr,
        connect: unsafe extern "C" fn(*mut fid_ep, *const u8, *const u8, usize) -> c_int,
        listen: unsafe extern "C" fn(*mut fid_pep) -> c_int,
        accept: unsafe extern "C" fn(*mut fid_ep, *const u8, usize) -> c_int,
        reject: unsafe extern "C" fn(*mut fid_pep, *mut fid, *const u8, usize) -> c_int,
    }
    head fi_ops_msg {
        size: usize,
        recv: unsafe extern "C" fn(*mut fid_ep, Ptr, usize, Ptr, u64, Ptr) -> isize,
        recvv: Ptr, recvmsg: Ptr,
        send: unsafe extern "C" fn(*mut fid_ep, *const u8, usize, Ptr, u64, Ptr) -> isize,
        sendv: Ptr, sendmsg: Ptr,
        inject: unsafe extern "C" fn(*mut fid_ep, *const u8, usize, u64) -> isize,
    }

    whole fi_rma_iov { addr: u64, len: usize, key: u64, }
    whole fi_msg_rma {
        msg_iov: *const iovec, desc: *mut Ptr, iov_count: usize, addr: u64,
        rma_iov: *const fi_rma_iov, rma_iov_count: usize, context: Ptr, data: u64,
    }
    head fi_ops_rma {
        size: usize, read: Ptr, readv: Ptr,
        readmsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg_rma, u64) -> isize,
        write: Ptr, writev: Ptr,
        writemsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg_rma, u64) -> isize,
    }
    head fi_ops_atomic {
        size: usize, write: Ptr, writev: Ptr, writemsg: Ptr, inject: Ptr,
        readwrite: unsafe extern "C" fn(*mut fid_ep, Ptr, usize, Ptr, Ptr, Ptr, u64, u64, u64, c_int, c_int, Ptr) -> isize,
        readwritev: Ptr, readwritemsg: Ptr,
        compwrite: unsafe extern "C" fn(*mut fid_ep, Ptr, usize, Ptr, Ptr, Ptr, Ptr, Ptr, u64, u64, u64, c_int, c_int, Ptr) -> isize,
    }
    whole fi_context2 { internal: [Ptr; 8], }
}

/// The start of what cxi's domain gives for `dom_ops_v3` and later, from its own `fi_cxi_ext.h`.
#[repr(C)]
pub struct fi_cxi_dom_ops {
    _cntr_read: Ptr,
    _topology: Ptr,
    pub enable_hybrid_mr_desc: unsafe extern "C" fn(*mut fid, bool) -> c_int,
}

/// The functions that the library exports.
pub struct Exports {
    pub version: unsafe extern "C" fn() -> u32,
    pub getinfo:
        unsafe extern "C" fn(u32, Ptr, Ptr, u64, *const fi_info, *mut *mut fi_info) -> c_int,
    pub dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, Ptr) -> c_int,
    pub strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

#[cfg(test)]
mod tests {
    use photon_testkit::headers;

    pub struct Structure {
        pub name: &'static str,
        pub extent: &'static str,
        pub size: usize,
        pub fields: &'static [(&'static str, usize, usize)],
    }

    #[test]
    fn the_declarations_match_the_installed_headers() {
        let names = ["fabric", "fi_atomic", "fi_cm", "fi_domain", "fi_endpoint", "fi_rma"];
        let prelude = &names.map(|name| format!("#include <rdma/{name}.h>\n")).concat();
        if !headers::are_installed("libfabric-dev", prelude, &["-w"]) {
            return;
        }
        let mut claims = Vec::new();
        for (name, value) in super::CONSTANTS {
            claims.push(format!("{name} == {value}ULL"));
        }
        for Structure { name, extent, size, fields } in super::STRUCTURES {
            // Later versions append to these two, and go by the version that the caller names.
            let grows = ["fi_cq_err_entry", "fi_info"].contains(name);
            let relation = if *extent == "whole" && !grows { "==" } else { ">=" };
            claims.push(format!("sizeof(struct {name}) {relation} {size}"));
            for (field, offset, size) in *fields {
                let field = field.trim_start_matches("r#");
                claims.push(format!("offsetof(struct {name}, {field}) == {offset}"));
                claims.push(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
            }
        }
        headers::check(prelude, &["-w"], &claims).unwrap_or_else(|e| panic!("{e}"));
        assert!(headers::check(prelude, &["-w"], &["FI_RMA == 0".into()]).is_err());
    }
}
