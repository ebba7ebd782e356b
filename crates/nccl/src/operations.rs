//! The collectives, and sends and receives.

use std::ffi::{c_int, c_void};
use std::ptr;

use comm::{Call, DataType, Stream, op};
use iccl_ffi::arguments::{choose, unsigned};
use iccl_ffi::error::Outcome;
use iccl_ffi::handles::Handle;
use iccl_ffi::operation::{DataTypeCode, Shape, run_or_record};

use crate::config::{self, Header};
use crate::export::export;
use crate::memory::record_event;
use crate::operators::RedOp;
use crate::state::Ready;

/// An `ncclDataType_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Type(c_int);

impl DataTypeCode for Type {
    #[inline]
    fn check(self) -> Outcome<DataType> {
        use DataType::*;
        choose(
            "datatype",
            self.0,
            &[I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, F8E4M3, F8E5M2],
        )
    }
}

/// Runs the call that `describe` builds for blocks of `shape`, or adds it to the open group.
///
/// # Safety
///
/// As for [`Stream::from_raw`]. `config` is null, or as for [`config::launch_event`].
#[inline(always)]
unsafe fn submit<B: Send + 'static>(
    (handle, stream, config): (Handle, *mut c_void, *const Header),
    shape: Shape,
    describe: impl FnOnce(&Ready, Shape) -> Outcome<Call<B>>,
) -> Outcome {
    let comm = Ready::of(handle)?;
    comm.state.check_open()?;
    let call = describe(&comm, shape)?;
    // SAFETY: the caller passes a stream and an event of the rank's device, and a readable `config`.
    let stream = unsafe {
        let stream = Stream::from_raw(stream);
        if !config.is_null()
            && let Some(event) = config::launch_event(config)?
        {
            // NCCL too records it before the launch, where the driver offers nothing better.
            record_event(comm.device(), event, stream)?;
        }
        stream
    };
    // NCCL drops an empty call. Ours would wait for the other ranks, and could not be captured.
    if shape.count == 0 {
        return Ok(());
    }
    run_or_record(handle, &comm, call.into(), stream)
}

/// Exports operations, whose arguments go on with the communicator and the stream. A second name is
/// that of the form with an `ncclCollConfig_t`.
macro_rules! operations {
    ($(
        fn $name:ident $(| $with_config:ident)? ($($argument:ident: $type:ty),*)
            = ($count:ident, $datatype:ident), $describe:expr;
    )*) => {$(
        operations!(@one $name $($with_config)?, ($($argument: $type),*), $count, $datatype, $describe);
    )*};
    (@one $name:ident, ($($argument:ident: $type:ty),*), $count:ident, $datatype:ident, $describe:expr) => {
        export! {
            fn $name($($argument: $type,)* comm: Handle, stream: *mut c_void) {
                operations!(@submit (comm, stream, ptr::null()), $count, $datatype, $describe)
            }
        }
    };
    (@one $name:ident $with_config:ident, ($($argument:ident: $type:ty),*), $count:ident, $datatype:ident, $describe:expr) => {
        operations!(@one $name, ($($argument: $type),*), $count, $datatype, $describe);
        export! {
            fn $with_config(
                $($argument: $type,)* comm: Handle, stream: *mut c_void, config: *const Header,
            ) {
                operations!(@submit (comm, stream, config), $count, $datatype, $describe)
            }
        }
    };
    (@submit $context:expr, $count:ident, $datatype:ident, $describe:expr) => {{
        let shape = Shape::new(stringify!($count), $count, $datatype)?;
        // SAFETY: the buffers, at the lengths that the count implies, and the stream stay valid
        // until the call has completed. A config is null, or as long as it claims.
        unsafe { submit($context, shape, $describe) }
    }};
}

type Input = *const c_void;
type Output = *mut c_void;

operations! {
    fn ncclAllReduce | ncclAllReduceConfig(
        sendbuff: Input, recvbuff: Output, count: usize, datatype: Type, op: RedOp
    ) = (count, datatype), |comm, all| {
        op.apply(comm, datatype, |op| op::all_reduce(all.at(sendbuff), all.at(recvbuff), op))
    };

    fn ncclReduce | ncclReduceConfig(
        sendbuff: Input, recvbuff: Output, count: usize, datatype: Type, op: RedOp, root: c_int
    ) = (count, datatype), |comm, all| {
        let root = unsigned("root", root)?;
        op.apply(comm, datatype, |op| op::reduce(all.at(sendbuff), all.at(recvbuff), op, root))
    };

    fn ncclReduceScatter | ncclReduceScatterConfig(
        sendbuff: Input, recvbuff: Output, recvcount: usize, datatype: Type, op: RedOp
    ) = (recvcount, datatype), |comm, block| {
        let all = block.per_rank(comm)?;
        op.apply(comm, datatype, |op| op::reduce_scatter(all.at(sendbuff), block.at(recvbuff), op))
    };

    fn ncclBroadcast | ncclBroadcastConfig(
        sendbuff: Input, recvbuff: Output, count: usize, datatype: Type, root: c_int
    ) = (count, datatype), |_, all| {
        Ok(op::broadcast(all.at(sendbuff), all.at(recvbuff), unsigned("root", root)?))
    };

    fn ncclBcast(
        buff: Output, count: usize, datatype: Type, root: c_int
    ) = (count, datatype), |_, all| {
        Ok(op::broadcast_in_place(all.at(buff), unsigned("root", root)?))
    };

    fn ncclAllGather | ncclAllGatherConfig(
        sendbuff: Input, recvbuff: Output, sendcount: usize, datatype: Type
    ) = (sendcount, datatype), |comm, block| {
        Ok(op::all_gather(block.at(sendbuff), block.per_rank(comm)?.at(recvbuff)))
    };

    fn ncclAlltoAll | ncclAlltoAllConfig(
        sendbuff: Input, recvbuff: Output, count: usize, datatype: Type
    ) = (count, datatype), |comm, block| {
        let all = block.per_rank(comm)?;
        Ok(op::all_to_all(all.at(sendbuff), all.at(recvbuff)))
    };

    fn ncclGather | ncclGatherConfig(
        sendbuff: Input, recvbuff: Output, count: usize, datatype: Type, root: c_int
    ) = (count, datatype), |comm, block| {
        let all = block.per_rank(comm)?;
        Ok(op::gather(block.at(sendbuff), all.at(recvbuff), unsigned("root", root)?))
    };

    fn ncclScatter | ncclScatterConfig(
        sendbuff: Input, recvbuff: Output, count: usize, datatype: Type, root: c_int
    ) = (count, datatype), |comm, block| {
        let all = block.per_rank(comm)?;
        Ok(op::scatter(all.at(sendbuff), block.at(recvbuff), unsigned("root", root)?))
    };

    fn ncclSend(
        sendbuff: Input, count: usize, datatype: Type, peer: c_int
    ) = (count, datatype), |_, all| Ok(op::send(all.at(sendbuff), unsigned("peer", peer)?, 0));

    fn ncclRecv(
        recvbuff: Output, count: usize, datatype: Type, peer: c_int
    ) = (count, datatype), |_, all| Ok(op::recv(all.at(recvbuff), unsigned("peer", peer)?, 0));
}
