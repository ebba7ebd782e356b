//! The jobs that move and sum rows. `kernels/rows.cu` has their kernels.

use std::cell::Cell;

use iccl_core::{DataType, ErrorDetail, Result};
use iccl_device::Kernel;
use iccl_reduce::{WeightedRow, copy};

use crate::audit::Audit;
use crate::exec::{Job, KernelId, SIMD, kernel_id};
use crate::table::{below, get, set};
use crate::unused_rows::UnusedRows;
use crate::{ExecTarget, Routes};

pub(crate) const WARPS_PER_BLOCK: usize = Kernel::THREADS / 32;
/// The bytes that a warp takes at a time.
const SUM_STEP: usize = 32 * 16;
const COPY_STEP: usize = 4 * SUM_STEP;

/// An array of `len` rows that is stored in two pieces.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Rows {
    /// The rows below `split`.
    pub first: *const u8,
    /// The number of the first row in `second`.
    pub split: usize,
    /// The other rows.
    pub second: *const u8,
    /// The total number of rows.
    pub len: usize,
}

impl Rows {
    /// Describes `len` contiguous rows.
    pub fn whole(first: *const u8, len: usize) -> Self {
        Self { first, split: len, second: first, len }
    }

    fn at(&self, row: usize, row_bytes: usize) -> *const u8 {
        match row.checked_sub(self.split) {
            None => self.first.wrapping_add(row * row_bytes),
            Some(row) => self.second.wrapping_add(row * row_bytes),
        }
    }
}

impl ExecTarget<'_> {
    /// `out[i] = source[index[i]]` for `count` rows. An index of -1 gives a zero row, and any other
    /// that is out of range leaves its row alone.
    ///
    /// # Safety
    ///
    /// The pointers are valid for these sizes, as [`ExecTarget`] describes.
    pub unsafe fn gather(
        &self,
        source: Rows,
        index: *const i32,
        count: usize,
        row_bytes: usize,
        out: *mut u8,
    ) -> Result<()> {
        // SAFETY: the caller keeps `source`, and `count` indices and output rows, valid.
        unsafe { self.run(&Gather::new(source, index, count, row_bytes, out)) }
    }

    /// `out[index[t, j]] = input[t]` for `[tokens, k]` indices, skipping those that are not below `rows`.
    ///
    /// # Safety
    ///
    /// The pointers are valid for these sizes, as [`ExecTarget`] describes, and `out` for the rows that
    /// are written.
    #[expect(
        clippy::too_many_arguments,
        reason = "inputs, sizes and outputs, as a kernel has them"
    )]
    pub unsafe fn scatter(
        &self,
        input: *const u8,
        index: *const i32,
        tokens: usize,
        k: usize,
        rows: usize,
        row_bytes: usize,
        out: *mut u8,
    ) -> Result<()> {
        // SAFETY: the caller keeps `tokens` input rows, their indices, and the rows that those name
        // valid.
        unsafe {
            self.run(&Scatter::new(input, Routes::by_token(index, tokens, k, rows), row_bytes, out))
        }
    }

    /// `out[t]` is the sum over ascending j of `weights[t, j] * source[index[t, j]]`, from +0, in
    /// `f32` (`f64` for `f64`) and rounded once. Indices out of range are skipped. `index` is
    /// `[tokens, k]`, and so is `weights` unless it is null.
    ///
    /// # Safety
    ///
    /// The pointers are valid for these sizes, as [`ExecTarget`] describes.
    #[expect(
        clippy::too_many_arguments,
        reason = "inputs, sizes and outputs, as a kernel has them"
    )]
    pub unsafe fn sum(
        &self,
        source: Rows,
        index: *const i32,
        weights: *const f32,
        tokens: usize,
        k: usize,
        hidden: usize,
        dtype: DataType,
        out: *mut u8,
    ) -> Result<()> {
        let routes = Routes::by_token(index, tokens, k, source.len);
        let sum = Sum::new(source, routes, weights, hidden, Float::new(dtype)?, out);
        // SAFETY: the caller keeps `source`, and the indices, weights and output of `tokens`
        // tokens, valid.
        unsafe { self.run(&sum) }
    }
}

/// A floating-point [`DataType`] of at least 16 bits, as a kernel takes it.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Float(u32);

impl Float {
    pub(crate) fn new(dtype: DataType) -> Result<Self> {
        if dtype.is_float() && !dtype.is_fp8() {
            return Ok(Self(dtype as u32));
        }
        Err(ErrorDetail::argument(
            "input",
            format!("holds {dtype}, but must hold f16, bf16, f32 or f64"),
        ))
    }

    fn dtype(self) -> DataType {
        DataType::ALL[self.0 as usize]
    }
}

/// Returns how many warps share a row. That is enough to fill a large GPU several times, and no
/// more, since each warp has to look up the routes.
fn warps_per_row(rows: usize, row_bytes: usize, step: usize) -> usize {
    let (steps, wanted) = (row_bytes.div_ceil(step).max(1), 32768_usize.div_ceil(rows.max(1)));
    steps.div_ceil(steps.div_ceil(wanted))
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Gather {
    source: Rows,
    index: *const i32,
    count: usize,
    row_bytes: usize,
    warps: usize,
    out: *mut u8,
    audit: Audit,
}

impl Gather {
    pub(crate) fn new(
        source: Rows,
        index: *const i32,
        count: usize,
        row_bytes: usize,
        out: *mut u8,
    ) -> Self {
        let warps = warps_per_row(count, row_bytes, COPY_STEP);
        Self { source, index, count, row_bytes, warps, out, audit: Audit::NONE }
    }

    pub(crate) fn with(self, audit: Audit) -> Self {
        Self { audit, ..self }
    }
}

impl Job for Gather {
    const KERNELS: &[KernelId] = &[kernel_id(c"iccl_gather")];

    fn blocks(&self) -> usize {
        self.audit.blocks + (self.count * self.warps).div_ceil(WARPS_PER_BLOCK)
    }

    unsafe fn on_host(&self) {
        let Self { source, row_bytes, .. } = *self;
        for at in 0..self.count {
            // SAFETY: `index` and `out` have `count` entries, and `below` bounds the source row.
            unsafe {
                let (index, to) = (get(self.index, at), self.out.add(at * row_bytes));
                match below(index, source.len) {
                    Some(row) => copy(source.at(row, row_bytes), to, row_bytes),
                    None if index == -1 => to.write_bytes(0, row_bytes),
                    None => {}
                }
            }
        }
    }
}

/// Copies each token to its rows, and its probabilities to `out_probs`. A probability of 0 gives a
/// zero row. Both `probs` and `out_probs` are null, or neither.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Scatter {
    pub input: *const u8,
    pub routes: Routes,
    pub probs: *const f32,
    pub row_bytes: usize,
    pub warps: usize,
    pub out: *mut u8,
    pub out_probs: *mut f32,
    pub audit: Audit,
    pub unused_rows: UnusedRows,
}

impl Scatter {
    pub(crate) fn new(input: *const u8, routes: Routes, row_bytes: usize, out: *mut u8) -> Self {
        let (probs, out_probs) = (std::ptr::null(), std::ptr::null_mut());
        let warps = warps_per_row(routes.tokens, row_bytes, COPY_STEP);
        Self {
            input,
            routes,
            probs,
            row_bytes,
            warps,
            out,
            out_probs,
            audit: Audit::NONE,
            unused_rows: UnusedRows::NONE,
        }
    }
}

impl Job for Scatter {
    const KERNELS: &[KernelId] = &[kernel_id(c"iccl_scatter")];

    fn blocks(&self) -> usize {
        self.audit.blocks + (self.routes.tokens * self.warps).div_ceil(WARPS_PER_BLOCK)
    }

    unsafe fn on_host(&self) {
        // SAFETY: the job's map and output columns are in host memory at their full lengths.
        unsafe { self.unused_rows.clear(&self.routes) };
        let bytes = self.row_bytes;
        for token in 0..self.routes.tokens {
            // SAFETY: `token` is in range, and `of` yields only rows and cells within the arrays.
            unsafe {
                for route in self.routes.of(token) {
                    let prob = (!self.probs.is_null()).then(|| get(self.probs, route.cell));
                    if let Some(prob) = prob {
                        set(self.out_probs, route.row, prob);
                    }
                    let to = self.out.add(route.row * bytes);
                    // Compare the bits, since a thread in denormals-are-zero mode would treat a
                    // subnormal as 0.
                    if prob.is_some_and(|prob| std::hint::black_box(prob.to_bits()) << 1 == 0) {
                        to.write_bytes(0, bytes);
                    } else {
                        copy(self.input.add(token * bytes), to, bytes);
                    }
                }
            }
        }
    }
}

thread_local! {
    /// One token's rows. The vector is reused so that a step allocates nothing.
    static WEIGHTED_ROWS: Cell<Vec<WeightedRow>> = const { Cell::new(Vec::new()) };
}

/// Sums each token's rows, times `weights` unless that is null.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Sum {
    source: Rows,
    routes: Routes,
    weights: *const f32,
    hidden: usize,
    warps: usize,
    float: Float,
    out: *mut u8,
    audit: Audit,
}

impl Sum {
    pub(crate) fn new(
        source: Rows,
        routes: Routes,
        weights: *const f32,
        hidden: usize,
        float: Float,
        out: *mut u8,
    ) -> Self {
        let warps = warps_per_row(routes.tokens, hidden * float.dtype().size(), SUM_STEP);
        Self { source, routes, weights, hidden, warps, float, out, audit: Audit::NONE }
    }

    pub(crate) fn with(self, audit: Audit) -> Self {
        Self { audit, ..self }
    }
}

impl Job for Sum {
    const KERNELS: &[KernelId] = &[kernel_id(c"iccl_sum")];

    fn blocks(&self) -> usize {
        self.audit.blocks + (self.routes.tokens * self.warps).div_ceil(WARPS_PER_BLOCK)
    }

    unsafe fn on_host(&self) {
        let (dtype, mut weighted_rows) = (self.float.dtype(), WEIGHTED_ROWS.take());
        weighted_rows.clear();
        weighted_rows.reserve(self.routes.width);
        let bytes = self.hidden * dtype.size();
        for token in 0..self.routes.tokens {
            weighted_rows.clear();
            // SAFETY: `token` is in range, and `of` yields only rows and cells within the arrays.
            unsafe {
                weighted_rows.extend(self.routes.of(token).map(|route| WeightedRow {
                    row: self.source.at(route.row, bytes),
                    weight: if self.weights.is_null() {
                        1.0
                    } else {
                        get(self.weights, route.cell)
                    },
                }));
                SIMD.weighted_sum(&weighted_rows, self.hidden, dtype, self.out.add(token * bytes));
            }
        }
        WEIGHTED_ROWS.set(weighted_rows);
    }
}

/// Copies each row's probability back to its token's cell, and zeroes the other cells.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Collect {
    pub probs: *const f32,
    pub routes: Routes,
    pub out: *mut f32,
}

impl Job for Collect {
    const KERNELS: &[KernelId] = &[kernel_id(c"iccl_collect")];

    fn blocks(&self) -> usize {
        self.routes.tokens.div_ceil(WARPS_PER_BLOCK)
    }

    unsafe fn on_host(&self) {
        // SAFETY: `out` is `[tokens, width]`, and `of` yields only rows and cells within the
        // arrays.
        unsafe {
            self.out.cast::<u8>().write_bytes(0, self.routes.tokens * self.routes.width * 4);
            for route in (0..self.routes.tokens).flat_map(|token| self.routes.of(token)) {
                set(self.out, route.cell, get(self.probs, route.row));
            }
        }
    }
}

/// The gradients of a weighted [`Sum`], for its rows and for its weights.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SumBackward {
    pub grad: *const u8,
    pub rows: *const u8,
    pub routes: Routes,
    pub weights: *const f32,
    pub hidden: usize,
    pub float: Float,
    pub rows_grad: *mut u8,
    pub weights_grad: *mut f32,
    pub audit: Audit,
    pub unused_rows: UnusedRows,
}

impl Job for SumBackward {
    const KERNELS: &[KernelId] = &[kernel_id(c"iccl_unweigh")];

    fn blocks(&self) -> usize {
        self.audit.blocks + self.routes.tokens
    }

    unsafe fn on_host(&self) {
        let (Self { routes, hidden, .. }, dtype) = (self, self.float.dtype());
        let bytes = hidden * dtype.size();
        // SAFETY: the arrays have the routes' sizes, and `of` yields only rows and cells within
        // them.
        unsafe {
            self.unused_rows.clear(routes);
            self.weights_grad.cast::<u8>().write_bytes(0, routes.tokens * routes.width * 4);
            for token in 0..routes.tokens {
                let grad = self.grad.add(token * bytes);
                for route in routes.of(token) {
                    let weighted_row =
                        WeightedRow { row: grad, weight: get(self.weights, route.cell) };
                    SIMD.weighted_sum(
                        &[weighted_row],
                        *hidden,
                        dtype,
                        self.rows_grad.add(route.row * bytes),
                    );
                    let dot = SIMD.dot([self.rows.add(route.row * bytes), grad], *hidden, dtype);
                    set(self.weights_grad, route.cell, dot);
                }
            }
        }
    }
}
