//! The few types, numbers and functions of DAT 2.0 that we use.

use std::ffi::{c_char, c_void};

/// Any of the library's objects.
pub(crate) type Handle = *mut c_void;
/// A `DAT_RETURN`.
pub(crate) type Status = u32;

/// Declares constants, each beside the C expression that the layout test compares it with.
macro_rules! constants {
    ($($name:ident = $value:expr, $c:literal;)*) => {
        $(pub(crate) const $name: u32 = $value;)*
        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, u32)] = &[$(($c, $name)),*];
    };
}

constants! {
    TYPE_MASK = 0x3fff_0000, "DAT_TYPE_MASK";
    QUALIFIER_IN_USE = 0x2_0000, "DAT_CONN_QUAL_IN_USE";
    INSUFFICIENT_RESOURCES = 0x3_0000, "DAT_INSUFFICIENT_RESOURCES";
    QUEUE_EMPTY = 0xd_0000, "DAT_QUEUE_EMPTY";
    TIMEOUT_EXPIRED = 0xf_0000, "DAT_TIMEOUT_EXPIRED";
    INVALID_ADDRESS = 0x12_0000, "DAT_INVALID_ADDRESS";
    NOT_IMPLEMENTED = 0x3fff_0000, "DAT_NOT_IMPLEMENTED";
    FOR_EVER = u32::MAX, "DAT_TIMEOUT_INFINITE";
    CLOSE_ABRUPT = 0, "DAT_CLOSE_ABRUPT_FLAG";
    CLOSE_GRACEFUL = 1, "DAT_CLOSE_GRACEFUL_FLAG";
    SUPPRESS = 1, "DAT_COMPLETION_SUPPRESS_FLAG";
    TRANSFER_EVENTS = 0x20, "DAT_EVD_DTO_FLAG";
    CONNECTION_EVENTS = 0x50, "DAT_EVD_CR_FLAG | DAT_EVD_CONNECTION_FLAG";
    LOCAL_ACCESS = 0x11, "DAT_MEM_PRIV_LOCAL_READ_FLAG | DAT_MEM_PRIV_LOCAL_WRITE_FLAG";
    READ_ACCESS = 0x03, "DAT_MEM_PRIV_LOCAL_READ_FLAG | DAT_MEM_PRIV_REMOTE_READ_FLAG";
    REMOTE_ACCESS = 0x33, "DAT_MEM_PRIV_ALL_FLAG";
    ATOMIC_ACCESS = 0x40, "DAT_IB_MEM_PRIV_REMOTE_ATOMIC";
    ALL_REQUEST_FIELDS = 0x1f, "DAT_CR_FIELD_ALL";
    ALL_PROVIDER_FIELDS = 0x7fff_ffff, "DAT_PROVIDER_FIELD_ALL";
    IB_EXTENSION = 1, "DAT_EXTENSION_IB";
    FETCH_ADD_OP = 0, "DAT_IB_FETCH_AND_ADD_OP";
    COMPARE_SWAP_OP = 1, "DAT_IB_CMP_AND_SWAP_OP";
    WRITE_IMMEDIATE_OP = 2, "DAT_IB_RDMA_WRITE_IMMED_OP";
    UD_SEND_OP = 3, "DAT_IB_UD_SEND_OP";
    QUERY_COUNTERS_OP = 4, "DAT_IB_QUERY_COUNTERS_OP";
    TRANSFER_EVENT = 1, "DAT_DTO_COMPLETION_EVENT";
    CONNECTION_REQUEST = 0x2001, "DAT_CONNECTION_REQUEST_EVENT";
    ESTABLISHED = 0x4001, "DAT_CONNECTION_EVENT_ESTABLISHED";
    UNREACHABLE = 0x4008, "DAT_CONNECTION_EVENT_UNREACHABLE";
    IB_TRANSFER_EVENT = 0x4_0000, "DAT_IB_DTO_EVENT";
    UD_REQUEST = 0x4_0001, "DAT_IB_UD_CONNECTION_REQUEST_EVENT";
    UD_ESTABLISHED = 0x4_0002, "DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED";
    IB_COLLECTIVE_EVENT = 0x4_0005, "DAT_IB_COLLECTIVE_EVENT";
    IMMEDIATE_DATA = 3, "DAT_IB_RDMA_WRITE_IMMED_DATA";
    MESSAGE_IMMEDIATE_DATA = 4, "DAT_IB_RECV_IMMED_DATA";
    FLUSHED = 1, "DAT_DTO_ERR_FLUSHED";
    UD_SERVICE = 1, "DAT_IB_SERVICE_TYPE_UD";
    ADDRESS_HANDLE_OFFSET = 16, "offsetof(DAT_IB_EXTENSION_EVENT_DATA, remote_ah)";
}

/// `DAT_IA_FIELD_ALL`.
pub(crate) const ALL_ADAPTER_FIELDS: u64 = 0x3f_ffff_ffff;

/// Declares plain C structures, with the C names that the layout test needs. A field that has no
/// C name is padding, or a run of members that we leave alone.
macro_rules! structures {
    ($($name:ident = $c:literal { $($field:ident: $type:ty $(= $member:literal)?,)* })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub(crate) struct $name { $(pub $field: $type,)* }
            // SAFETY: it consists of integers and raw pointers.
            unsafe impl bytemuck::Zeroable for $name {}
        )*
        #[cfg(test)]
        pub(super) fn layouts() -> Vec<(String, usize)> {
            vec![$(
                (format!("sizeof({})", $c), size_of::<$name>()),
                $($((format!("offsetof({}, {})", $c, $member), std::mem::offset_of!($name, $field)),)?)*
            )*]
        }
    };
}

structures! {
    ProviderInfo = "DAT_PROVIDER_INFO" {
        name: [u8; 256] = "ia_name",
        major: u32 = "dapl_version_major",
        _minor: u32,
        thread_safe: u32 = "is_thread_safe",
    }
    NamedAttribute = "DAT_NAMED_ATTR" {
        name: *const c_char = "name",
        value: *const c_char = "value",
    }
    AdapterFacts = "DAT_IA_ATTR" {
        _names: [u8; 512],
        _versions: [u32; 4],
        address: *const libc::sockaddr = "ia_address_ptr",
        max_endpoints: i32 = "max_eps",
        max_requests: i32 = "max_dto_per_ep",
        max_reads_in: i32 = "max_rdma_read_per_ep_in",
        max_reads_out: i32 = "max_rdma_read_per_ep_out",
        _max_dispatchers: i32,
        max_events: i32 = "max_evd_qlen",
        _memory: [u64; 3],
        _max_zones: i32,
        max_message: u32 = "max_message_size",
        max_transfer: u32 = "max_rdma_size",
        _max_windows: i32,
        _max_window_address: u64,
        _more_limits: [i32; 10],
        extension: u32 = "extension_supported",
        extension_version: i32 = "extension_version",
        _attributes: [u64; 4],
    }
    ProviderFacts = "DAT_PROVIDER_ATTR" {
        name: [u8; 256] = "provider_name",
        _traits: [u32; 63],
        attribute_count: i32 = "num_provider_specific_attr",
        attributes: *const NamedAttribute = "provider_specific_attr",
    }
    EndpointWishes = "DAT_EP_ATTR" {
        service: u32 = "service_type",
        max_message: u32 = "max_message_size",
        max_transfer: u32 = "max_rdma_size",
        _quality_and_flags: [u32; 3],
        receives: i32 = "max_recv_dtos",
        requests: i32 = "max_request_dtos",
        receive_segments: i32 = "max_recv_iov",
        request_segments: i32 = "max_request_iov",
        reads_in: i32 = "max_rdma_read_in",
        reads_out: i32 = "max_rdma_read_out",
        _watermark: i32,
        read_segments: i32 = "max_rdma_read_iov",
        write_segments: i32 = "max_rdma_write_iov",
        _attribute_count: i32,
        _attributes: [u64; 3],
    }
    SharedQueueWishes = "DAT_SRQ_ATTR" {
        receives: i32 = "max_recv_dtos",
        segments: i32 = "max_recv_iov",
        _watermark: i32,
    }
    RequestFacts = "DAT_CR_PARAM" {
        _caller: [u64; 2],
        len: i32 = "private_data_size",
        data: *const u8 = "private_data",
        _endpoint: Handle,
    }
    Segment = "DAT_LMR_TRIPLET" {
        address: u64 = "virtual_address",
        len: u32 = "segment_length",
        key: u32 = "lmr_context",
    }
    RemoteSegment = "DAT_RMR_TRIPLET" {
        address: u64 = "virtual_address",
        len: u32 = "segment_length",
        key: u32 = "rmr_context",
    }
    Region = "DAT_REGION_DESCRIPTION" {
        start: *mut u8 = "for_va",
        _shared_memory: *mut u8,
    }
    Agent = "DAT_OS_WAIT_PROXY_AGENT" {
        data: *const c_void = "instance_data",
        function: *const c_void = "proxy_agent_func",
    }
    Extension = "DAT_IB_EXTENSION_EVENT_DATA" {
        kind: u32 = "type",
        status: u32 = "status",
        immediate: u32 = "val.immed.data",
        group: u64 = "coll.handle",
        group_context: u64 = "coll.context",
        _rest: [u64; 4],
    }
    AddressHandle = "DAT_IB_ADDR_HANDLE" {
        verbs: *mut VerbsHandle = "ah",
        queue_pair: u32 = "qpn",
        _adapter: [u32; 7],
    }
    VerbsHandle = "struct ibv_ah" {
        _device: *mut c_void,
        domain: *mut c_void = "pd",
        _handle: u32,
    }
    VerbsPath = "struct ibv_ah_attr" {
        _global: [u64; 3],
        lid: u16 = "dlid",
        service_level: u8 = "sl",
        _local: [u8; 3],
        port: u8 = "port_num",
    }
    Event = "DAT_EVENT" {
        number: u32 = "event_number",
        _dispatcher: Handle,
        endpoint: Handle = "event_data.connect_event_data.ep_handle",
        cookie: u64 = "event_data.dto_completion_event_data.user_cookie",
        status: u32 = "event_data.dto_completion_event_data.status",
        len: u32 = "event_data.dto_completion_event_data.transfered_length",
        request: Handle = "event_data.cr_arrival_event_data.cr_handle",
        _truncated: u64,
        extension: Extension = "event_extension_data",
    }
}

impl Extension {
    /// What the event of a UD endpoint's handshake has in place of the group.
    pub fn address_handle(&self) -> AddressHandle {
        // SAFETY: it lies inside, and any bytes are one.
        unsafe {
            (&raw const *self)
                .byte_add(ADDRESS_HANDLE_OFFSET as usize)
                .cast::<AddressHandle>()
                .read()
        }
    }
}

/// Declares the table of the library's functions, all of which return a [`Status`].
macro_rules! functions {
    ($($name:ident($($parameter:tt)*);)*) => {
        pub(crate) struct Functions { $(pub $name: unsafe extern "C" fn($($parameter)*) -> Status,)* }

        impl Functions {
            /// # Safety
            /// `library` is DAT 2, and is never unloaded.
            pub(super) unsafe fn find(library: &libloading::os::unix::Library) -> Result<Self, libloading::Error> {
                // SAFETY: the signatures are those of DAT 2's headers.
                unsafe { Ok(Self { $($name: *library.get(concat!("dat_", stringify!($name), "\0").as_bytes())?,)* }) }
            }
        }
    };
}

functions! {
    registry_list_providers(i32, *mut i32, *mut *mut ProviderInfo);
    strerror(Status, *mut *const c_char, *mut *const c_char);
    ia_openv(*const c_char, i32, *mut Handle, *mut Handle, u32, u32, u32);
    ia_query(Handle, *mut Handle, u64, *mut AdapterFacts, u64, *mut ProviderFacts);
    ia_close(Handle, u32);
    pz_create(Handle, *mut Handle);
    pz_free(Handle);
    lmr_create(Handle, u32, Region, u64, Handle, u32, u32, *mut Handle, *mut u32, *mut u32, *mut u64, *mut u64);
    lmr_free(Handle);
    cno_create(Handle, Agent, *mut Handle);
    cno_modify_agent(Handle, Agent);
    cno_wait(Handle, u32, *mut Handle);
    cno_free(Handle);
    evd_create(Handle, i32, Handle, u32, *mut Handle);
    evd_modify_cno(Handle, Handle);
    evd_enable(Handle);
    evd_disable(Handle);
    evd_dequeue(Handle, *mut Event);
    evd_free(Handle);
    psp_create(Handle, u64, Handle, u32, *mut Handle);
    psp_free(Handle);
    cr_query(Handle, u32, *mut RequestFacts);
    cr_accept(Handle, Handle, i32, *const u8);
    cr_reject(Handle, i32, *const u8);
    srq_create(Handle, Handle, *mut SharedQueueWishes, *mut Handle);
    srq_post_recv(Handle, i32, *mut Segment, u64);
    srq_free(Handle);
    ep_create(Handle, Handle, Handle, Handle, Handle, *const EndpointWishes, *mut Handle);
    ep_create_with_srq(Handle, Handle, Handle, Handle, Handle, Handle, *const EndpointWishes, *mut Handle);
    ep_connect(Handle, *const libc::sockaddr, u64, u32, i32, *const u8, u32, u32);
    ep_disconnect(Handle, u32);
    ep_post_send(Handle, i32, *mut Segment, u64, u32);
    ep_post_recv(Handle, i32, *mut Segment, u64, u32);
    ep_post_rdma_read(Handle, i32, *mut Segment, u64, *const RemoteSegment, u32);
    ep_post_rdma_write(Handle, i32, *mut Segment, u64, *const RemoteSegment, u32);
    ep_free(Handle);
    extension_op(Handle, u32, ...);
}
