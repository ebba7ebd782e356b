//! The reduction operators that a program creates.

use std::ffi::c_void;

use comm::ReduceOp;
use iccl_ffi::arguments::write_result;
use iccl_ffi::error::entry;
use iccl_ffi::operation::DataTypeCode;
use iccl_ffi::operators::Operators;

use crate::communicator::{COMMUNICATORS, infinicclComm_t};
use crate::{infinicclDataType_t, infinicclRedOp_t, infinicclResult_t, infinicclScalarResidence_t};

/// The gap is `infinicclNumOps`.
pub(crate) static OPERATORS: Operators = {
    use ReduceOp::*;
    Operators::new(&[
        Some(Sum),
        Some(Prod),
        Some(Max),
        Some(Min),
        Some(Avg),
        None,
        Some(And),
        Some(Or),
        Some(Xor),
    ])
};

/// Creates an operator for the reductions of `comm`, which multiplies this rank's elements by
/// `*scalar` and then sums them over the ranks. Each rank creates its own, with any scalar, and
/// this call involves no other rank. All ranks of a reduction must pass such an operator, or none.
///
/// `datatype` is the scalar's type. It must be that of the reductions, or infinicclFloat32 if they
/// are of narrower floats. Those are multiplied and added in 32 bits, and rounded once. Integers
/// wrap. A scalar on the device must stay valid, and may not change while a reduction runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclRedOpCreatePreMulSum(
    op: *mut infinicclRedOp_t,
    scalar: *const c_void,
    datatype: infinicclDataType_t,
    residence: infinicclScalarResidence_t,
    comm: infinicclComm_t,
) -> infinicclResult_t {
    // SAFETY: the header requires `op` to be writable, and `scalar` to be an element of `datatype`
    // in the memory that `residence` names.
    entry("infinicclRedOpCreatePreMulSum", || unsafe {
        write_result("op", op, || {
            COMMUNICATORS.get(comm)?;
            OPERATORS.create(comm, scalar, datatype.check()?, residence.0).map(infinicclRedOp_t)
        })
    })
}

/// Destroys an operator that was created for `comm`. Calls that have been made with it are not
/// affected, even if they are in an open group or on a stream. Destroying `comm` destroys its
/// operators too.
#[unsafe(no_mangle)]
pub extern "C" fn infinicclRedOpDestroy(
    op: infinicclRedOp_t,
    comm: infinicclComm_t,
) -> infinicclResult_t {
    entry("infinicclRedOpDestroy", || {
        COMMUNICATORS.get(comm)?;
        OPERATORS.destroy(comm, op.0)
    })
}
