//! The five collectives of an expert group.

use std::ffi::c_void;

use comm::DataType::{F32, U8};
use comm::experts::{ExpertGroup, Plan};
use comm::{DataType, Stream};
use iccl_core::lock;
use iccl_ffi::operation::DataTypeCode;
use iccl_ffi::recording::{self, group_entry};

use super::group::{PLANS, infinicclEpPlan_t};
use crate::arrays::{array, array_of, is_given, with_c_names};
use crate::{infinicclDataType_t, infinicclResult_t};

/// Runs `body` as the exported `function`. It gets the validated `types` and the length of a row.
fn step<const N: usize>(
    function: &str,
    plan: infinicclEpPlan_t,
    types: [infinicclDataType_t; N],
    body: impl FnOnce(&mut ExpertGroup, &mut Plan, [DataType; N], usize) -> comm::Result<()>,
) -> infinicclResult_t {
    group_entry(function, || {
        let (group, plan) = &*PLANS.get(plan)?;
        // Abort on an error, since the other ranks would otherwise wait for this one.
        recording::reject_in_group().inspect_err(|_| group.comm.abort())?;
        let mut checked = [U8; N];
        for (checked, raw) in checked.iter_mut().zip(types) {
            *checked = raw.check().inspect_err(|_| group.comm.abort())?;
        }
        with_c_names(body(&mut lock(&group.experts), &mut lock(plan), checked, group.hidden))
    })
}

/// Computes the routing of `plan` from `topk_idx`, a `[tokens, top_k]` array of expert numbers of
/// `index_type`, in which -1 means no expert.
///
/// `rows_per_expert` receives the number of rows of each of this rank's experts, including padding
/// and limited by the capacity. `counts` receives how often each of them was selected, and `total`
/// receives the number of rows routed to this rank before any were dropped. These two may be null.
/// All three have `count_type`. Both types must be 32-bit or 64-bit integers.
///
/// This function and the next four are collectives, and cannot be called between
/// `infinicclGroupStart` and `infinicclGroupEnd`. Their arrays are row-major, and must be on the
/// rank's device if it has one. Any error makes the communicator fail, except an invalid handle or
/// a rejected graph capture. An optional array must be null on all ranks or on none, even where it
/// is empty. `rows` is the number of rows that the caller's receive buffers hold.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclEpPrepare(
    topk_idx: *const c_void,
    tokens: usize,
    index_type: infinicclDataType_t,
    count_type: infinicclDataType_t,
    rows_per_expert: *mut c_void,
    counts: *mut c_void,
    total: *mut c_void,
    plan: infinicclEpPlan_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    let types = [index_type, count_type];
    // SAFETY: the header requires the arrays, at the lengths that the sizes imply, and `stream`, to
    // stay valid until the call has completed.
    step("infinicclEpPrepare", plan, types, |group, plan, [index_type, count_type], _| unsafe {
        let topk_idx = &array(topk_idx, index_type);
        let [padded, unpadded, sum] =
            &mut [rows_per_expert, counts, total].map(|it| array(it, count_type));
        let step = group.prepare(plan, topk_idx, tokens, padded);
        let step = if counts.is_null() { step } else { step.unpadded(unpadded) };
        let step = if total.is_null() { step } else { step.total(sum) };
        step.on(Stream::from_raw(stream)).run()
    })
}

/// Copies each of `tokens` to its rows of `recv_tokens` on its experts' ranks, and zeroes the
/// padding. Rows are ordered by expert, then by source rank, and then by token.
///
/// Optionally, `recv_weights` receives each row's entry of `topk_weights`, and `recv_scales`
/// receives the `scale_bytes` bytes that the row's token has in `scales`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclEpDispatch(
    tokens: *const c_void,
    topk_weights: *const f32,
    scales: *const c_void,
    rows: usize,
    scale_bytes: usize,
    datatype: infinicclDataType_t,
    recv_tokens: *mut c_void,
    recv_weights: *mut f32,
    recv_scales: *mut c_void,
    plan: infinicclEpPlan_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the arrays, at the lengths that the sizes imply, and `stream`, to
    // stay valid until the call has completed.
    step("infinicclEpDispatch", plan, [datatype], |group, plan, [dtype], hidden| unsafe {
        let input = &array(tokens, dtype);
        let output = &mut array_of(recv_tokens, rows.saturating_mul(hidden), dtype);
        let weights = (&array(topk_weights, F32), &mut array(recv_weights, F32));
        let scales = (&array(scales, U8), &mut array(recv_scales, U8));
        let mut step = group.dispatch(plan, input, output).scales(scales.0, scale_bytes, scales.1);
        if is_given(topk_weights, recv_weights) {
            step = step.weights(weights.0, weights.1);
        }
        step.on(Stream::from_raw(stream)).run()
    })
}

/// Returns the rows of `expert_out` to their tokens' ranks, and sums them into `result`. Each sum
/// follows the order of the token's selections, is accumulated in 32 bits (64 for doubles), and is
/// rounded once. Unless `topk_weights` is null, each row is first multiplied by its weight.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclEpCombine(
    expert_out: *const c_void,
    topk_weights: *const f32,
    rows: usize,
    datatype: infinicclDataType_t,
    result: *mut c_void,
    plan: infinicclEpPlan_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the arrays, at the lengths that the sizes imply, and `stream`, to
    // stay valid until the call has completed.
    step("infinicclEpCombine", plan, [datatype], |group, plan, [dtype], hidden| unsafe {
        let input = &array_of(expert_out, rows.saturating_mul(hidden), dtype);
        let (weights, output) = (&array(topk_weights, F32), &mut array(result, dtype));
        let step = group.combine(plan, input, output);
        let step = if topk_weights.is_null() { step } else { step.weights(weights) };
        step.on(Stream::from_raw(stream)).run()
    })
}

/// Runs the backward pass of an unweighted combine, which dispatches `grad` and optionally its
/// `scales`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclEpCombineBwd(
    grad: *const c_void,
    scales: *const c_void,
    rows: usize,
    scale_bytes: usize,
    datatype: infinicclDataType_t,
    grad_expert_out: *mut c_void,
    recv_scales: *mut c_void,
    plan: infinicclEpPlan_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the arrays, at the lengths that the sizes imply, and `stream`, to
    // stay valid until the call has completed.
    step("infinicclEpCombineBwd", plan, [datatype], |group, plan, [dtype], hidden| unsafe {
        let input = &array(grad, dtype);
        let output = &mut array_of(grad_expert_out, rows.saturating_mul(hidden), dtype);
        let scales = (&array(scales, U8), &mut array(recv_scales, U8));
        let step = group.combine_bwd(plan, input, output).scales(scales.0, scale_bytes, scales.1);
        step.on(Stream::from_raw(stream)).run()
    })
}

/// Runs the backward pass of a dispatch, which combines `grad`. Optionally, each row's entry of
/// `grad_recv_weights` is returned to its selection's entry of `grad_topk_weights`. A selection
/// without a row gets 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclEpDispatchBwd(
    grad: *const c_void,
    grad_recv_weights: *const f32,
    rows: usize,
    datatype: infinicclDataType_t,
    grad_tokens: *mut c_void,
    grad_topk_weights: *mut f32,
    plan: infinicclEpPlan_t,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the arrays, at the lengths that the sizes imply, and `stream`, to
    // stay valid until the call has completed.
    step("infinicclEpDispatchBwd", plan, [datatype], |group, plan, [dtype], hidden| unsafe {
        let input = &array_of(grad, rows.saturating_mul(hidden), dtype);
        let output = &mut array(grad_tokens, dtype);
        let weights = (&array(grad_recv_weights, F32), &mut array(grad_topk_weights, F32));
        let mut step = group.dispatch_bwd(plan, input, output);
        if is_given(grad_recv_weights, grad_topk_weights) {
            step = step.weights(weights.0, weights.1);
        }
        step.on(Stream::from_raw(stream)).run()
    })
}
