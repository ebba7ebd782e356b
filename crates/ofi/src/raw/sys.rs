//! The part of libfabric's ABI that we use, as of version 1.9, and a little of libibverbs'. Later
//! versions only append to it.
//!
//! Names are those of the headers. A struct ends after its last field in use, unless we allocate
//! it.

#![allow(non_camel_case_types, dead_code, reason = "the layouts are C's")]

use std::ffi::{c_char, c_int, c_void};

use libc::iovec;

/// Declares constants and structs, and lists them for the test that compares them with the headers.
macro_rules! abi {
    (
        $(const $constant:ident: $kind:ty = $value:expr;)*
        $(struct $name:ident { $($field:ident: $type:ty),* $(,)? })*
    ) => {
        $(pub(super) const $constant: $kind = $value;)*
        $(#[repr(C)] pub(super) struct $name { $(pub $field: $type),* })*

        /// C expressions, and the values that they must have.
        #[cfg(test)]
        fn facts() -> Vec<(String, u64)> {
            let mut facts = vec![$((stringify!($constant).to_owned(), $constant as u64)),*];
            $($(
                let name = stringify!($name);
                let field = stringify!($field).trim_start_matches("r#");
                let offset = std::mem::offset_of!($name, $field);
                facts.push((format!("offsetof(struct {name}, {field})"), offset as u64));
                facts.push((format!("sizeof(((struct {name} *)0)->{field})"), size_of::<$type>() as u64));
            )*)*
            facts
        }
    };
}

/// A function that we do not call, or a pointer that we do not follow.
type Unused = usize;
type Void = *mut c_void;
type Function<F> = Option<F>;

pub(super) type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const fi_info,
    *mut *mut fi_info,
) -> c_int;

/// Attributes that we allocate, followed by zeros for the fields that later versions have appended.
#[repr(C)]
pub(super) struct Padded<T>(T, [u64; 8]);

impl<T> Padded<T> {
    pub(super) fn new(attributes: T) -> Self {
        Self(attributes, [0; 8])
    }

    pub(super) fn as_mut_ptr(&mut self) -> *mut T {
        std::ptr::from_mut(self).cast()
    }
}

/// Opens an object that `A` describes, within one of type `P`.
pub(super) type Open<P, A, T> = unsafe extern "C" fn(*mut P, *mut A, *mut *mut T, Void) -> c_int;
type Post<M> = unsafe extern "C" fn(*mut fid_ep, *const M, u64) -> isize;
type IsValid = unsafe extern "C" fn(*mut fid_ep, c_int, c_int, *mut usize) -> c_int;

abi! {
    const FI_MSG: u64 = 1 << 1;
    const FI_RMA: u64 = 1 << 2;
    const FI_ATOMIC: u64 = 1 << 4;
    const FI_READ: u64 = 1 << 8;
    const FI_WRITE: u64 = 1 << 9;
    const FI_RECV: u64 = 1 << 10;
    const FI_SEND: u64 = 1 << 11;
    const FI_REMOTE_READ: u64 = 1 << 12;
    const FI_REMOTE_WRITE: u64 = 1 << 13;
    const FI_COMPLETION: u64 = 1 << 24;
    const FI_INJECT_COMPLETE: u64 = 1 << 26;
    const FI_TRANSMIT_COMPLETE: u64 = 1 << 27;
    const FI_DELIVERY_COMPLETE: u64 = 1 << 28;
    const FI_LOCAL_COMM: u64 = 1 << 51;
    const FI_REMOTE_COMM: u64 = 1 << 52;
    const FI_CONTEXT2: u64 = 1 << 52;
    const FI_CONTEXT: u64 = 1 << 59;
    const FI_ADDR_UNSPEC: u64 = u64::MAX;
    const FI_SHARED_CONTEXT: usize = usize::MAX;

    const FI_MR_LOCAL: c_int = 1 << 2;
    const FI_MR_VIRT_ADDR: c_int = 1 << 4;
    const FI_MR_ALLOCATED: c_int = 1 << 5;
    const FI_MR_PROV_KEY: c_int = 1 << 6;
    const FI_MR_ENDPOINT: c_int = 1 << 9;

    const FI_SOCKADDR: u32 = 1;
    const FI_SOCKADDR_IN: u32 = 2;
    const FI_SOCKADDR_IN6: u32 = 3;
    const FI_EP_RDM: c_int = 3;
    const FI_THREAD_SAFE: c_int = 1;
    const FI_THREAD_DOMAIN: c_int = 3;
    const FI_PROGRESS_MANUAL: c_int = 2;
    const FI_RM_ENABLED: c_int = 2;
    const FI_CQ_FORMAT_MSG: c_int = 2;
    const FI_WAIT_NONE: c_int = 0;
    const FI_WAIT_FD: c_int = 3;
    const FI_GETWAIT: c_int = 5;
    const FI_ENABLE: c_int = 6;

    const FI_UINT32: c_int = 5;
    const FI_UINT64: c_int = 7;
    const FI_SUM: c_int = 2;
    const FI_BOR: c_int = 6;
    const FI_BAND: c_int = 7;
    const FI_BXOR: c_int = 9;
    const FI_ATOMIC_READ: c_int = 10;
    const FI_ATOMIC_WRITE: c_int = 11;
    const FI_CSWAP: c_int = 12;

    const FI_EAGAIN: c_int = libc::EAGAIN;
    const FI_ENODATA: c_int = libc::ENODATA;
    const FI_EAVAIL: c_int = 259;

    const IBV_FORK_UNNEEDED: c_int = 2;

    struct fi_info {
        next: *mut fi_info, caps: u64, mode: u64, addr_format: u32,
        src_addrlen: usize, dest_addrlen: usize, src_addr: Void, dest_addr: Void, handle: Unused,
        tx_attr: *mut fi_tx_attr, rx_attr: *mut fi_rx_attr, ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr, fabric_attr: *mut fi_fabric_attr,
    }
    struct fi_tx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        inject_size: usize, size: usize,
    }
    struct fi_rx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        total_buffered_recv: usize, size: usize,
    }
    struct fi_ep_attr {
        r#type: c_int, protocol: u32, protocol_version: u32, max_msg_size: usize,
        msg_prefix_size: usize, max_order_raw_size: usize, max_order_war_size: usize,
        max_order_waw_size: usize, mem_tag_format: u64, tx_ctx_cnt: usize,
    }
    struct fi_domain_attr {
        domain: Unused, name: *const c_char, threading: c_int, control_progress: c_int,
        data_progress: c_int, resource_mgmt: c_int, av_type: c_int, mr_mode: c_int,
        mr_key_size: usize, cq_data_size: usize, cq_cnt: usize, ep_cnt: usize, tx_ctx_cnt: usize,
        rx_ctx_cnt: usize, max_ep_tx_ctx: usize, max_ep_rx_ctx: usize, max_ep_stx_ctx: usize,
    }
    struct fi_fabric_attr { fabric: Unused, name: *const c_char, prov_name: *const c_char }

    struct fid { fclass: usize, context: Void, ops: *const fi_ops }
    struct fi_ops {
        size: usize,
        close: Function<unsafe extern "C" fn(*mut fid) -> c_int>,
        bind: Function<unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int>,
        control: Function<unsafe extern "C" fn(*mut fid, c_int, Void) -> c_int>,
    }

    struct fid_fabric { fid: fid, ops: *const fi_ops_fabric }
    struct fi_ops_fabric {
        size: usize, domain: Function<Open<fid_fabric, fi_info, fid_domain>>,
        passive_ep: Unused, eq_open: Unused, wait_open: Unused,
        trywait: Function<unsafe extern "C" fn(*mut fid_fabric, *mut *mut fid, c_int) -> c_int>,
    }

    struct fid_domain { fid: fid, ops: *const fi_ops_domain, mr: *const fi_ops_mr }
    struct fi_ops_domain {
        size: usize,
        av_open: Function<Open<fid_domain, fi_av_attr, fid_av>>,
        cq_open: Function<Open<fid_domain, fi_cq_attr, fid_cq>>,
        endpoint: Function<Open<fid_domain, fi_info, fid_ep>>,
        scalable_ep: Unused, cntr_open: Unused, poll_open: Unused,
        stx_ctx: Function<Open<fid_domain, fi_tx_attr, fid_stx>>,
    }
    struct fid_stx { fid: fid }

    struct fid_mr { fid: fid, mem_desc: Void, key: u64 }
    struct fi_ops_mr {
        size: usize,
        reg: Function<unsafe extern "C" fn(
            *mut fid, *const c_void, usize, u64, u64, u64, u64, *mut *mut fid_mr, Void,
        ) -> c_int>,
    }

    struct fid_av { fid: fid, ops: *const fi_ops_av }
    struct fi_av_attr {
        r#type: c_int, rx_ctx_bits: c_int, count: usize, ep_per_node: usize,
        name: Unused, map_addr: Unused, flags: u64,
    }
    struct fi_ops_av {
        size: usize,
        insert: Function<
            unsafe extern "C" fn(*mut fid_av, *const c_void, usize, *mut u64, u64, Void) -> c_int,
        >,
    }

    struct fid_cq { fid: fid, ops: *const fi_ops_cq }
    struct fi_cq_attr {
        size: usize, flags: u64, format: c_int, wait_obj: c_int, signaling_vector: c_int,
        wait_cond: c_int, wait_set: Unused,
    }
    struct fi_cq_msg_entry { op_context: Void, flags: u64, len: usize }
    struct fi_cq_err_entry {
        op_context: Void, flags: u64, len: usize, buf: Void, data: u64, tag: u64, olen: usize,
        err: c_int, prov_errno: c_int, err_data: Void, err_data_size: usize,
    }
    struct fi_ops_cq {
        size: usize,
        read: Function<unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_msg_entry, usize) -> isize>,
        readfrom: Unused,
        readerr: Function<unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize>,
    }

    struct fid_ep {
        fid: fid, ops: Unused, cm: *const fi_ops_cm, msg: *const fi_ops_msg,
        rma: *const fi_ops_rma, tagged: Unused, atomic: *const fi_ops_atomic,
    }
    struct fi_ops_cm {
        size: usize, setname: Unused,
        getname: Function<unsafe extern "C" fn(*mut fid, Void, *mut usize) -> c_int>,
    }

    struct fi_msg {
        msg_iov: *const iovec, desc: *mut Void, iov_count: usize, addr: u64,
        context: Void, data: u64,
    }
    struct fi_ops_msg {
        size: usize, recv: Unused, recvv: Unused, recvmsg: Function<Post<fi_msg>>,
        send: Unused, sendv: Unused, sendmsg: Function<Post<fi_msg>>,
    }

    struct fi_rma_iov { addr: u64, len: usize, key: u64 }
    struct fi_msg_rma {
        msg_iov: *const iovec, desc: *mut Void, iov_count: usize, addr: u64,
        rma_iov: *const fi_rma_iov, rma_iov_count: usize, context: Void, data: u64,
    }
    struct fi_ops_rma {
        size: usize, read: Unused, readv: Unused, readmsg: Function<Post<fi_msg_rma>>,
        write: Unused, writev: Unused, writemsg: Function<Post<fi_msg_rma>>,
    }

    struct fi_ioc { addr: Void, count: usize }
    struct fi_rma_ioc { addr: u64, count: usize, key: u64 }
    struct fi_msg_atomic {
        msg_iov: *const fi_ioc, desc: *mut Void, iov_count: usize, addr: u64,
        rma_iov: *const fi_rma_ioc, rma_iov_count: usize, datatype: c_int, op: c_int,
        context: Void, data: u64,
    }
    struct fi_ops_atomic {
        size: usize, write: Unused, writev: Unused, writemsg: Function<Post<fi_msg_atomic>>,
        inject: Unused, readwrite: Unused, readwritev: Unused,
        readwritemsg: Function<unsafe extern "C" fn(
            *mut fid_ep, *const fi_msg_atomic, *mut fi_ioc, *mut Void, usize, u64,
        ) -> isize>,
        compwrite: Unused, compwritev: Unused,
        compwritemsg: Function<unsafe extern "C" fn(
            *mut fid_ep, *const fi_msg_atomic, *const fi_ioc, *mut Void, usize,
            *mut fi_ioc, *mut Void, usize, u64,
        ) -> isize>,
        writevalid: Function<IsValid>, readwritevalid: Function<IsValid>,
        compwritevalid: Function<IsValid>,
    }

    struct ibv_device_attr {
        fw_ver: [c_char; 64], node_guid: u64, sys_image_guid: u64, max_mr_size: u64,
        page_size_cap: u64, vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: c_int,
        max_qp_wr: c_int, device_cap_flags: u32, max_sge: c_int, max_sge_rd: c_int, max_cq: c_int,
        max_cqe: c_int, max_mr: c_int, max_pd: c_int, max_qp_rd_atom: c_int, max_ee_rd_atom: c_int,
        max_res_rd_atom: c_int, max_qp_init_rd_atom: c_int, max_ee_init_rd_atom: c_int,
        atomic_cap: c_int, max_ee: c_int, max_rdd: c_int, max_mw: c_int, max_raw_ipv6_qp: c_int,
        max_raw_ethy_qp: c_int, max_mcast_grp: c_int, max_mcast_qp_attach: c_int,
        max_total_mcast_qp_attach: c_int, max_ah: c_int, max_fmr: c_int, max_map_per_fmr: c_int,
        max_srq: c_int, max_srq_wr: c_int, max_srq_sge: c_int, max_pkeys: u16,
        local_ca_ack_delay: u8, phys_port_cnt: u8,
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    #[ignore = "needs libfabric's headers"]
    fn the_headers_agree() {
        let ours = [
            ("fi_av_attr", size_of::<fi_av_attr>()),
            ("ibv_device_attr", size_of::<ibv_device_attr>()),
            ("fi_cq_msg_entry", size_of::<fi_cq_msg_entry>()),
            ("fi_msg", size_of::<fi_msg>()),
            ("fi_msg_rma", size_of::<fi_msg_rma>()),
            ("fi_msg_atomic", size_of::<fi_msg_atomic>()),
            ("fi_context2", super::super::buffer::CONTEXT_BYTES),
        ];
        let sizes = ours.map(|(name, size)| (format!("sizeof(struct {name})"), size as u64));
        let headers = ["atomic", "cm", "domain", "errno", "rma"];
        let mut source = headers.map(|name| format!("#include <rdma/fi_{name}.h>\n")).concat();
        source += "#include <infiniband/verbs.h>\n";
        let room = size_of::<Padded<fi_cq_attr>>();
        source += &format!("_Static_assert(sizeof(struct fi_cq_attr) <= {room}, \"room\");\n");
        for (expression, value) in facts().into_iter().chain(sizes) {
            source += &format!("_Static_assert({expression} == {value}ULL, \"{expression}\");\n");
        }
        let file = tempfile::NamedTempFile::with_suffix(".c").unwrap();
        std::fs::write(&file, source).unwrap();
        let output = Command::new("cc").arg("-fsyntax-only").arg(file.path()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
