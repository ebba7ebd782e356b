//! Token permutation, which needs no communicator.

use std::ffi::{c_int, c_uchar, c_void};

use comm::DataType::{F32, I32, U8};
use comm::Stream;
use comm::permute::{self, Shape, Task};
use iccl_ffi::error::{Outcome, entry};
use iccl_ffi::operation::DataTypeCode;

use crate::arrays::{array, is_given, with_c_names};
use crate::{infinicclDataType_t, infinicclResult_t};

/// The sizes of a token permutation between a `[tokens, hidden]` array and a `[rows, hidden]`
/// array, in which the tokens are sorted by expert. A token has one row for each of its experts,
/// and a map records which rows those are.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct infinicclPermuteShape_t {
    /// The number of tokens.
    pub tokens: usize,
    /// The number of experts, for a row id map. Probabilities are then `[tokens, experts]`.
    pub experts: usize,
    /// The number of selections per token for an index map, or 0 for a row id map. With an index
    /// map, probabilities are `[tokens, top_k]`.
    pub top_k: usize,
    /// The number of permuted rows, with any padding.
    pub rows: usize,
    /// The number of elements in a row.
    pub hidden: usize,
}

impl From<infinicclPermuteShape_t> for Shape {
    fn from(shape: infinicclPermuteShape_t) -> Self {
        let infinicclPermuteShape_t { tokens, experts, top_k, rows, hidden } = shape;
        match top_k {
            0 => Self::masked(tokens, experts, rows, hidden),
            _ => Self::indexed(tokens, top_k, rows, hidden),
        }
    }
}

/// Builds a row id map from `routing_map`, a `[tokens, experts]` mask. The nonzero entries are
/// numbered by expert and then by token, and each number is a permuted row. `map` is `[tokens, 2 *
/// experts + 1]`. For a token with m experts, it holds the token's rows in descending order from
/// column 0, their experts from column `experts`, and m in the last column. All other entries are
/// -1.
///
/// The permutation functions take their inputs, then their sizes, and then their outputs. They need
/// no communicator, and are never part of a group. Their arrays are row-major, and must be either
/// all in host memory or all on one device. No output may overlap another array.
///
/// Except on NVIDIA GPUs, the calls block, and reject invalid maps and indices. On NVIDIA GPUs,
/// they return once they are enqueued, and all but the first call on a device can be captured in a
/// graph. An invalid map or index then poisons all outputs of the call, in stream order: every byte
/// becomes 0xFF, which is NaN in every floating-point type, or every entry of an index map becomes
/// -2. A poisoned map is itself invalid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclMakeRowIdMap(
    routing_map: *const c_uchar,
    tokens: usize,
    experts: usize,
    map: *mut c_int,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the arrays, at the lengths that the sizes imply, and `stream`, to
    // stay valid until the call has completed.
    entry("infinicclMakeRowIdMap", || unsafe {
        let (mask, map) = (&array(routing_map, U8), &mut array(map, I32));
        with_c_names(
            permute::row_id_map(mask, tokens, experts, map).on(Stream::from_raw(stream)).run(),
        )
    })
}

/// Builds an index map from `topk_idx`, a `[tokens, top_k]` array of expert numbers. The selections
/// are sorted stably by expert, and the first `rows` of them are kept. `map` is `[top_k, tokens]`,
/// and holds each selection's row, or -1 if the selection was dropped or was itself -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclMakeIndexMap(
    topk_idx: *const c_int,
    tokens: usize,
    top_k: usize,
    experts: usize,
    rows: usize,
    map: *mut c_int,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the arrays, at the lengths that the sizes imply, and `stream`, to
    // stay valid until the call has completed.
    entry("infinicclMakeIndexMap", || unsafe {
        let (selections, map) = (&array(topk_idx, I32), &mut array(map, I32));
        let task = permute::index_map(selections, tokens, top_k, experts, rows, map);
        with_c_names(task.on(Stream::from_raw(stream)).run())
    })
}

/// Builds a chunk map, which divides `rows` rows into `chunks` consecutive chunks of `split_sizes`
/// rows, and moves chunk `sorted_idx[j]` to position j. `map` receives the destination of each row.
/// Rows after the last chunk stay where they are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclMakeChunkMap(
    split_sizes: *const c_int,
    sorted_idx: *const c_int,
    chunks: usize,
    rows: usize,
    map: *mut c_int,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the arrays, at the lengths that the sizes imply, and `stream`, to
    // stay valid until the call has completed.
    entry("infinicclMakeChunkMap", || unsafe {
        let (sizes, order, map) =
            (&array(split_sizes, I32), &array(sorted_idx, I32), &mut array(map, I32));
        with_c_names(
            permute::chunk_map(sizes, order, chunks, rows, map).on(Stream::from_raw(stream)).run(),
        )
    })
}

/// Copies each token of `input` to each of its rows in `output`, and zeroes all other rows.
///
/// The other arrays may be null. Each row's entry of `probs` is copied to `permuted_probs`, and a
/// row whose probability is exactly 0 is zeroed. `scales` has `scale_bytes` bytes per token, which
/// are copied to the token's rows of `permuted_scales`. With a row id map, the rows of expert e are
/// shifted by `pad_offsets[e]`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclPermute(
    input: *const c_void,
    map: *const c_int,
    probs: *const f32,
    scales: *const c_void,
    pad_offsets: *const c_int,
    shape: infinicclPermuteShape_t,
    scale_bytes: usize,
    datatype: infinicclDataType_t,
    output: *mut c_void,
    permuted_probs: *mut f32,
    permuted_scales: *mut c_void,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the arrays, at the lengths that the sizes imply, and `stream`, to
    // stay valid until the call has completed.
    entry("infinicclPermute", || unsafe {
        let dtype = datatype.check()?;
        let (input, map, output) =
            (&array(input, dtype), &array(map, I32), &mut array(output, dtype));
        let prob_arrays = (&array(probs, F32), &mut array(permuted_probs, F32));
        let scale_arrays = (&array(scales, U8), &mut array(permuted_scales, U8));
        let (pads, mut task) =
            (&array(pad_offsets, I32), permute::permute(input, map, shape.into(), output));
        if is_given(probs, permuted_probs) {
            task = task.probs(prob_arrays.0, prob_arrays.1);
        }
        if is_given(scales, permuted_scales) {
            task = task.scales(scale_arrays.0, scale_bytes, scale_arrays.1);
        }
        if !pad_offsets.is_null() {
            task = task.padded(pads);
        }
        with_c_names(task.on(Stream::from_raw(stream)).run())
    })
}

/// Sums each token's rows of `input` into `output`. The elements must be floating-point. Without
/// `merging_probs`, this and `infinicclPermute` are each other's backward pass.
///
/// The other arrays may be null. Each row is multiplied by its entry of `merging_probs`. Each row's
/// entry of `permuted_probs` is copied back to `probs`, whose other entries are zeroed.
/// `pad_offsets` is used as in `infinicclPermute`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclUnpermute(
    input: *const c_void,
    map: *const c_int,
    merging_probs: *const f32,
    permuted_probs: *const f32,
    pad_offsets: *const c_int,
    shape: infinicclPermuteShape_t,
    datatype: infinicclDataType_t,
    output: *mut c_void,
    probs: *mut f32,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the arrays, at the lengths that the sizes imply, and `stream`, to
    // stay valid until the call has completed.
    entry("infinicclUnpermute", || unsafe {
        let dtype = datatype.check()?;
        let (input, map, output) =
            (&array(input, dtype), &array(map, I32), &mut array(output, dtype));
        let prob_arrays = (&array(permuted_probs, F32), &mut array(probs, F32));
        let (weights, pads) = (&array(merging_probs, F32), &array(pad_offsets, I32));
        let mut task = permute::unpermute(input, map, shape.into(), output);
        if !merging_probs.is_null() {
            task = task.merging_probs(weights);
        }
        if is_given(permuted_probs, probs) {
            task = task.probs(prob_arrays.0, prob_arrays.1);
        }
        if !pad_offsets.is_null() {
            task = task.padded(pads);
        }
        with_c_names(task.on(Stream::from_raw(stream)).run())
    })
}

/// Computes the gradients of an `infinicclUnpermute` of `input` with `merging_probs`. Rows and
/// entries that are not routed become zero. `pad_offsets` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclUnpermuteBackward(
    output_grad: *const c_void,
    input: *const c_void,
    map: *const c_int,
    merging_probs: *const f32,
    pad_offsets: *const c_int,
    shape: infinicclPermuteShape_t,
    datatype: infinicclDataType_t,
    input_grad: *mut c_void,
    probs_grad: *mut f32,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the arrays, at the lengths that the sizes imply, and `stream`, to
    // stay valid until the call has completed.
    entry("infinicclUnpermuteBackward", || unsafe {
        let dtype = datatype.check()?;
        let (grad, input, map) =
            (&array(output_grad, dtype), &array(input, dtype), &array(map, I32));
        let (weights, pads) = (&array(merging_probs, F32), &array(pad_offsets, I32));
        let grads = (&mut array(input_grad, dtype), &mut array(probs_grad, F32));
        let mut task =
            permute::unpermute_backward(grad, input, map, weights, shape.into(), grads.0, grads.1);
        if !pad_offsets.is_null() {
            task = task.padded(pads);
        }
        with_c_names(task.on(Stream::from_raw(stream)).run())
    })
}

/// Reorders the rows of a `[rows, hidden]` array by a chunk map, so that `output[map[i]] =
/// input[i]`. Unless both are null, `probs` has one entry per row, and is reordered into
/// `permuted_probs`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclSortChunks(
    input: *const c_void,
    map: *const c_int,
    probs: *const f32,
    rows: usize,
    hidden: usize,
    datatype: infinicclDataType_t,
    output: *mut c_void,
    permuted_probs: *mut f32,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the arrays, at the lengths that the sizes imply, and `stream`, to
    // stay valid until the call has completed.
    entry("infinicclSortChunks", || unsafe {
        let dtype = datatype.check()?;
        let (input, map, output) =
            (&array(input, dtype), &array(map, I32), &mut array(output, dtype));
        sort(permute::sort_chunks(input, map, rows, hidden, output), probs, permuted_probs, stream)
    })
}

/// Reorders rows so that `output[i] = input[map[i]]`. This is the inverse of `infinicclSortChunks`,
/// and also its backward pass.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn infinicclUnsortChunks(
    input: *const c_void,
    map: *const c_int,
    probs: *const f32,
    rows: usize,
    hidden: usize,
    datatype: infinicclDataType_t,
    output: *mut c_void,
    permuted_probs: *mut f32,
    stream: *mut c_void,
) -> infinicclResult_t {
    // SAFETY: the header requires the arrays, at the lengths that the sizes imply, and `stream`, to
    // stay valid until the call has completed.
    entry("infinicclUnsortChunks", || unsafe {
        let dtype = datatype.check()?;
        let (input, map, output) =
            (&array(input, dtype), &array(map, I32), &mut array(output, dtype));
        sort(
            permute::unsort_chunks(input, map, rows, hidden, output),
            probs,
            permuted_probs,
            stream,
        )
    })
}

/// # Safety
///
/// `probs` and `permuted_probs` must be null or have an entry per row, and they and `stream` must
/// stay valid until the task has completed.
unsafe fn sort(
    task: Task<'_, permute::Sort>,
    probs: *const f32,
    permuted_probs: *mut f32,
    stream: *mut c_void,
) -> Outcome {
    // SAFETY: the caller keeps both arrays and the stream valid until the task has completed.
    let (from, mut to, stream) =
        unsafe { (array(probs, F32), array(permuted_probs, F32), Stream::from_raw(stream)) };
    let task = if is_given(probs, permuted_probs) { task.probs(&from, &mut to) } else { task };
    with_c_names(task.on(stream).run())
}
